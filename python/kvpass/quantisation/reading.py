"""Reads a quantised checkpoint as the state of the plain model, with each weight still packed."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from kvpass.errors import KVPassError
from kvpass.quantisation.config import QuantisationConfig
from kvpass.quantisation.formats.awq_gptq import read_awq_gptq
from kvpass.quantisation.formats.compressed_tensors import read_compressed_tensors
from kvpass.quantisation.formats.fp8 import read_fp8
from kvpass.quantisation.formats.mxfp4 import read_mxfp4
from kvpass.quantisation.formats.parts import Tensors, require
from kvpass.quantisation.saved_names import SavedNames
from kvpass.quantisation.separate_experts import stack_separate_experts, unlike_parts
from kvpass.quantisation.tensor import QuantisedTensor

_READERS = {
    **dict.fromkeys(("awq", "gptq", "gptq_v2"), read_awq_gptq),
    "fp8": read_fp8,
    "mxfp4": read_mxfp4,
    "compressed-tensors": read_compressed_tensors,
}
# Activations and the cache are not quantised as the checkpoint's makers did it.
_UNUSED = re.compile(r"\.(input|output|activation|q|k|v|kv)_(scale|scale_ub|global_scale|zero_point)$")


def _read_tensors(paths: Iterable[Path], config: QuantisationConfig, names: SavedNames) -> Tensors:
    """By their keys in the files."""
    tensors: Tensors = {}
    for path in paths:
        if path.suffix != ".safetensors":
            raise KVPassError(f"a quantised checkpoint must be in safetensors, and {path.name} is not")
        with safe_open(path, "pt") as file:
            used = [key for key in file.keys() if not _UNUSED.search(key) or names.parameter(key)]  # noqa: SIM118
            tensors |= {key: file.get_tensor(key) for key in used}
    _READERS[config.packing](tensors, config, names)
    for key, tensor in tensors.items():
        if tensor.dtype.itemsize == 1 and key.endswith("weight"):
            raise KVPassError(f"{key} is stored as {tensor.dtype}, which is not supported")
    for key in tensors:
        is_stray = key.endswith(".weight_scale") and not names.parameter(key)
        require(not is_stray, key.removesuffix("_scale"), "it has scales, but no codes")
    return tensors


def read_state(paths: Iterable[Path], config: QuantisationConfig, names: SavedNames) -> Tensors:
    """The checkpoint as the plain model would have saved it."""
    tensors = _read_tensors(paths, config, names)
    stack_separate_experts(tensors, names)
    return tensors


def packed_parameters(state: Tensors, names: SavedNames) -> set[str]:
    """The keys in the model of all that has a quantised part."""
    keys = (names.parameter(key) for key, each in state.items() if isinstance(each, QuantisedTensor))
    return {key for key in keys if key}


def check_still_packed(model: Any, keys: Iterable[str]) -> None:
    """A weight that loading has unpacked is several times its size, and rounded to the model's type."""
    loaded = model.state_dict()
    for key in sorted(keys):
        if not isinstance(loaded[key], QuantisedTensor):
            raise unlike_parts(key)
