"""Exports a large Llama without reading or writing its matrices. The host fills them with random numbers.

The checkpoint is a sparse file that is never touched, as the two steps that would read it are replaced: the
probe that chooses the precision, and the writing of large parameters.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from iree.compiler import ir
from scales import Scale

from kvpass.artifact.manifest_parts import Source
from kvpass.exporter import lowering, pipeline
from kvpass.exporter.options import ExportOptions
from kvpass.exporter.precision import Precision
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.ir.attention import cache_owners
from kvpass.planning.placement import Placement
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.choice import find_target
from kvpass.weights.fold import FoldWeights

_BF16_ONE = b"\x80\x3f"


def _write_checkpoint(folder: Path, scale: Scale) -> None:
    """Its norms are ones, and its matrices holes."""
    config = transformers.LlamaConfig(**scale.config, architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {key: each.shape for key, each in transformers.LlamaForCausalLM(config).state_dict().items()}
    header, end = {}, 0
    for key, shape in sorted(shapes.items(), key=lambda each: len(each[1])):
        start, end = end, end + 2 * math.prod(shape)
        header[key] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.write(_BF16_ONE * sum(shape[0] for shape in shapes.values() if len(shape) == 1))
        file.truncate(8 + len(text) + end)


def export_without_weights(folder: Path, scratch: Path, scale: Scale, weights: str) -> None:
    """`missing.json` lists what the archive lacks. The precision is the narrowest that the probe allows."""
    if not (source := scratch / "large").exists():
        _write_checkpoint(source, scale)
    missing: dict[str, tuple[str, int]] = {}

    class WithoutMatrices(FoldWeights):
        def write_archive(self, path: Path, others: Mapping[str, bytes] | None = None) -> None:
            for key, folded in list(self._folded.items()):
                if (tensor := folded.types[""]).dtype in ("bf16", "si32"):
                    missing[key] = tensor.dtype, tensor.byte_size
                    del self._folded[key]
            super().write_archive(path, others)

    def narrowest(module: ir.Operation, *_: Any) -> Precision:
        arithmetic = target.fastest_arithmetic if weights == "bf16" else Arithmetic()
        return Precision(("f16",) * len(cache_owners(module)), arithmetic, arithmetic.floats, frozenset(), ())

    target = find_target("cuda", None)
    placement = Placement(1, "heads", 1, scale.config["max_position_embeddings"], 1, "f16")
    with (
        mock.patch.object(pipeline, "choose_precision", narrowest),
        mock.patch.object(lowering, "FoldWeights", WithoutMatrices),
    ):
        options, origin = ExportOptions(placement, target, weights, True), Source("random", "", "random")
        pipeline.run_pipeline(
            find_checkpoint(source), origin, options, "random", folder, "vmfb", lambda: None
        )
    (folder / "missing.json").write_text(json.dumps(missing))
