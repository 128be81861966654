"""What is timed: kvpass's artifacts, and the same models in the peers' own formats."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvpass
from kvpass.frontend.find_checkpoint import find_checkpoint

HERE = Path(__file__).parent
WORK = HERE.parents[1] / "build" / "benchmark"
PEERS = HERE.parents[1] / ".venv-peers"
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))


@dataclass(frozen=True)
class System:
    name: str
    kind: str
    settings: dict[str, Any]
    python: Path = Path(sys.executable)
    is_baseline: bool = False  # of several, the fastest counts


def folder_of(model: str) -> Path:
    return find_checkpoint(model).folder


def artifact(model: str, **options: Any) -> str:
    folder = WORK / "-".join([Path(model).name, *(f"{key}={value}" for key, value in options.items())])
    return str(kvpass.export_model(model, folder, **options))


def exported(name: str, model: str, threads: int, *, is_baseline: bool = False, **options: Any) -> System:
    settings = {"path": artifact(model, **options), "threads": threads}
    return System(name, "kvpass", settings, is_baseline=is_baseline)


def variant(baseline: System, name: str, **settings: Any) -> System:
    return System(name, baseline.kind, baseline.settings | settings)


def peers_python() -> Path:
    python, wanted, stamp = PEERS / "bin" / "python", HERE / "peers.txt", PEERS / "installed"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        print("installing the peers, and building llama.cpp for this CPU", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        # optimum-intel brings one that was built for another torch, and transformers then fails to import.
        subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision"], check=True)
        stamp.write_text(wanted.read_text())
    return python


def _converted(model: str, suffix: str, command: list[Any]) -> str:
    """Runs the command once, with a place for its output as the last argument."""
    output, partial = WORK / f"{Path(model).name}-{suffix}", WORK / f"partial-{suffix}"
    if not output.exists():
        shutil.rmtree(partial, ignore_errors=True)
        done = subprocess.run([*command, partial], capture_output=True, text=True, cwd=WORK)
        if done.returncode:
            sys.exit(f"cannot make {output}:\n{done.stderr[-2000:]}")
        partial.replace(output)
    return str(output)


def gguf(model: str, kind: str = "F16") -> str:
    if kind == "F16":
        return _converted(model, "f16.gguf", [peers_python(), HERE / "to_gguf.py", folder_of(model)])
    command = [peers_python(), HERE / "quantise_gguf.py", gguf(model), kind]
    return _converted(model, f"{kind.lower()}.gguf", command)


def llama_cpp(model: str, threads: int, kind: str = "F16") -> list[System]:
    settings = {"path": gguf(model, kind), "threads": threads}
    return [
        System(name, "llama.cpp", settings | {"flash_attention": flash}, peers_python(), is_baseline=True)
        for name, flash in ((f"llama.cpp {kind}", False), (f"llama.cpp {kind}, flash attention", True))
    ]


def openvino_export(model: str) -> list[Any]:
    options = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
    return [peers_python().with_name("optimum-cli"), "export", "openvino", "-m", folder_of(model), *options]


def openvino(model: str, threads: int) -> list[System]:
    """With its defaults, which are bf16 arithmetic where the CPU has it and an 8-bit cache."""
    settings = {"path": _converted(model, "openvino", openvino_export(model)), "threads": threads}
    return [System("OpenVINO", "openvino", settings, peers_python(), is_baseline=True)]


def onnx_runtime(model: str, threads: int) -> list[System]:
    """In f32: its 16-bit model fails on a CPU at the first decode step."""
    builder = [peers_python(), "-m", "onnxruntime_genai.models.builder", "-i", folder_of(model)]
    path = _converted(model, "onnx", [*builder, "-p", "fp32", "-e", "cpu", "-o"])
    return [
        System(
            "ONNX Runtime f32", "onnx", {"path": path, "threads": threads}, peers_python(), is_baseline=True
        )
    ]


def eager(model: str, threads: int) -> list[System]:
    settings = {"path": str(folder_of(model)), "threads": threads}
    return [System("transformers f32", "transformers", settings, is_baseline=True)]


PEER_SYSTEMS = {"llama.cpp": llama_cpp, "openvino": openvino, "onnx": onnx_runtime, "transformers": eager}
