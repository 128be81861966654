"""Every setting of every peer that is tried for a type of weights."""

import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from conversions import gguf, onnx, openvino_ir, peers_python
from llama_bench import help_of
from systems import System, folder_of

GGUF_FORMATS = {"bf16": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
FURTHER_GGUF_FORMATS = {"bf16": [], "int8": ["Q8_K_R8"], "int4": ["IQ4_XS"]}  # if a llama-quantize has them
OPENVINO_FORMATS = {"bf16": ["fp16"], "int8": ["int8_asym", "int8_sym"], "int4": ["int4_asym", "int4_sym"]}
ONNX_FORMATS = {"bf16": ["fp32"], "int8": [], "int4": ["int4"]}  # in 16 bits, it fails at a CPU's first step


@dataclass(frozen=True)
class Setting:
    engine: str
    format: str
    options: str  # in words
    kind: str  # how it is run
    convert: Callable[[], str]  # gives the model's path
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.engine} {self.format}, {self.options}".removesuffix(", ")

    def system(self, threads: int) -> System:
        python = Path(sys.executable) if self.kind in ("transformers", "llama-bench") else peers_python()
        settings = {"path": self.convert(), "threads": threads} | self.arguments
        return System(self.name, self.kind, settings, python, is_baseline=True)


def llama_cpp(model: str, weights: str) -> Iterator[Setting]:
    choices: dict[str, dict[str, Any]] = {
        "": {"flash_attention": False},
        "flash attention": {"flash_attention": True},
    }
    if "num_experts" in json.loads((folder_of(model) / "config.json").read_text()):
        # An expert then gets more tokens at once.
        choices["flash attention, ubatch 2048"] = {"flash_attention": True, "ubatch": 2048}
    for kind in GGUF_FORMATS[weights]:
        for words, arguments in choices.items():
            yield Setting("llama.cpp", kind, words, "llama.cpp", partial(gguf, model, kind), arguments)


def openvino(model: str, weights: str) -> Iterator[Setting]:
    """With its defaults: bf16 arithmetic where the CPU has it, and int8 with integer weights."""
    for kind in OPENVINO_FORMATS[weights]:
        yield Setting("OpenVINO", kind, "", "openvino", partial(openvino_ir, model, kind), {})


def onnx_runtime(model: str, weights: str) -> Iterator[Setting]:
    for kind in ONNX_FORMATS[weights]:
        yield Setting("ONNX Runtime", kind, "", "onnx", partial(onnx, model, kind), {})


def eager(model: str, weights: str) -> Iterator[Setting]:
    if weights == "bf16":
        yield Setting("transformers", "f32", "", "transformers", lambda: str(folder_of(model)), {})


def llama_bench(model: str, weights: str, name: str, program: Path, choices: list[str]) -> Iterator[Setting]:
    formats = {kind: partial(gguf, model, kind) for kind in GGUF_FORMATS[weights]}
    if (quantiser := program.with_name("llama-quantize")).is_file():
        known = set(help_of(quantiser).split()) & set(FURTHER_GGUF_FORMATS[weights])
        formats |= {kind: partial(gguf, model, kind, quantiser) for kind in sorted(known)}
    for kind, convert in formats.items():
        for flags in choices or ["-fa 0", "-fa 1"]:
            arguments = {"program": str(program), "flags": shlex.split(flags)}
            yield Setting(name, kind, flags, "llama-bench", convert, arguments)


PEERS = {"llama.cpp": llama_cpp, "openvino": openvino, "onnx": onnx_runtime, "transformers": eager}


def settings_of(model: str, arguments: Namespace) -> list[Setting]:
    groups = [PEERS[name](model, arguments.weights) for name in arguments.peers]
    groups += [llama_bench(model, arguments.weights, *each) for each in arguments.llama_bench]
    return [setting for group in groups for setting in group]
