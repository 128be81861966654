"""Reads AWQ, GPTQ and FP8 checkpoints. Codes stay in their mapped files until they are needed."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from kvpass.errors import KVPassError
from kvpass.quantisation.config import ZERO_STEPS, Quantisation
from kvpass.quantisation.tensor import QuantisedTensor, Scheme, quantised_matrix

Tensors = dict[str, torch.Tensor]

_SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word has each of its eight columns
_FP8_SCALES = ("_scale", "_scale_inv")  # both multiply
# Activations and the cache are not quantised as the checkpoint's makers did it.
_UNUSED = (
    ".input_scale",
    ".activation_scale",
    ".input_scale_ub",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
)


def _require(condition: object, name: str, fault: str) -> None:
    if not condition:
        raise KVPassError(
            f"the quantised weight {name} is damaged, or not as quantization_config says: {fault}"
        )


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields along the last axis, lowest first, as signed numbers about the middle of their range."""
    fields = words.contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], -1).flatten(-2)
    return (fields - 2 ** (bits - 1)).view(torch.int8)


def _awq_fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    return _fields(words, bits).unflatten(-1, (-1, 8))[..., _AWQ_FIELDS].flatten(-2)


def _checked_scales(name: str, scales: torch.Tensor) -> torch.Tensor:
    scales = scales.float() if scales.dtype == torch.float8_e8m0fnu else scales
    _require(scales.dtype in _SCALE_DTYPES, name, f"its scales are {scales.dtype}")
    _require(scales.isfinite().all(), name, "a scale is not a finite number")
    return scales


def _integer_matrix(name: str, tensors: Tensors, quantisation: Quantisation) -> QuantisedTensor:
    """The files have [inputs, outputs]. AWQ packs along the outputs; GPTQ its codes along the inputs."""
    is_awq = quantisation.packing == "awq"
    words, zeros, scales = (tensors.pop(f"{name}.{part}", None) for part in ("qweight", "qzeros", "scales"))
    _require(zeros is not None and scales is not None, name, "it lacks its qzeros or scales")
    assert words is not None and zeros is not None and scales is not None
    _require(
        all(each.dim() == 2 and each.numel() for each in (words, zeros, scales)), name, "it is no matrix"
    )
    _require(words.dtype == zeros.dtype == torch.int32, name, "it is not packed in int32")
    # Single modules may have other bits and groups than the config gives, so the shapes say.
    (groups, rows), bits = scales.shape, 32 * zeros.shape[1] / scales.shape[1]
    if bits not in ((4,) if is_awq else (4, 8)):
        raise KVPassError(f"{name} has {bits:g} bits a weight; kvpass reads 4, and in GPTQ also 8")
    bits = int(bits)
    depth = len(words) if is_awq else len(words) * 32 // bits
    fits = len(zeros) == groups and words.shape[1] == (rows * bits // 32 if is_awq else rows)
    _require(fits, name, "the shapes of qweight, qzeros and scales disagree")

    if (column_groups := tensors.pop(f"{name}.g_idx", None)) is None:
        _require(not quantisation.is_reordered or groups == 1, name, "it lacks its g_idx")
        stated = quantisation.group or depth
        _require(-(-depth // stated) == groups or depth % groups == 0, name, f"it has {groups} groups")
        column_groups = torch.arange(depth) // (stated if -(-depth // stated) == groups else depth // groups)
    is_list = column_groups.shape == (depth,) and column_groups.dtype in (torch.int32, torch.int64)
    _require(
        is_list and column_groups.min() >= 0 and column_groups.max() < groups, name, "its g_idx is wrong"
    )

    if quantisation.packing == "gptq":
        # The first format stores each zero less one. A zero of 0 borrows from the next, as in GPTQModel.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    fields, codes = partial(_awq_fields if is_awq else _fields, bits=bits), f"int{bits}"
    parts: dict[str, Callable[[], torch.Tensor]] = {
        "codes": lambda: fields(words).T if is_awq else fields(words.T),
        "scales": lambda: scales.T,
        "zeros": lambda: fields(zeros).T * ZERO_STEPS[codes],
    }
    scheme = Scheme(codes, _checked_scales(name, scales).dtype, bool(fields(zeros).any()))
    return quantised_matrix(name, (rows, depth), scheme, lambda part: parts[part](), column_groups)


def _fp8_matrix(
    key: str, codes: torch.Tensor, scales: torch.Tensor, quantisation: Quantisation
) -> QuantisedTensor:
    if codes.dim() == 3 and scales.dim() > 0 and len(scales) == len(codes) > 0:  # experts, already stacked
        pairs = enumerate(zip(codes, scales, strict=True))
        return torch.stack([_fp8_matrix(f"{key}.{at}", *pair, quantisation) for at, pair in pairs])
    _require(codes.dim() == 2 and codes.numel(), key, "it is no matrix")
    (rows, depth), scales = codes.shape, _checked_scales(key, scales)
    blocks = [(quantisation.block_rows or rows, quantisation.group or depth), (rows, depth), (1, depth)]
    grid = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    fitting = [block for block in blocks if grid.shape == (-(-rows // block[0]), -(-depth // block[1]))]
    _require(fitting, key, f"its scales are {list(scales.shape)}")
    bits = codes.view(torch.int8)
    _require((bits & 0x7F).max() < 0x7F, key, "a weight is not a number")
    scheme, (block_rows, block_columns) = Scheme("fp8", grid.dtype, False), fitting[0]
    parts = {"codes": bits, "scales": grid}
    return quantised_matrix(
        key, (rows, depth), scheme, parts.__getitem__, torch.arange(depth) // block_columns, block_rows
    )


def read_state(paths: Iterable[Path], quantisation: Quantisation, skeleton: torch.nn.Module) -> Tensors:
    """The checkpoint as the plain model, of which `skeleton` has the modules, would have saved it."""
    modules = dict(skeleton.named_modules())
    tensors: Tensors = {}
    for path in paths:
        if path.suffix != ".safetensors":
            raise KVPassError(f"a quantised checkpoint must be in safetensors, and {path.name} is not")
        with safe_open(path, "pt") as file:
            tensors |= {key: file.get_tensor(key) for key in file.keys() if not key.endswith(_UNUSED)}  # noqa: SIM118
    for key, tensor in list(tensors.items()):
        if key.endswith(".qweight") and quantisation.packing != "fp8":
            name = key.removesuffix(".qweight")
            module = modules.get(name) or modules.get(f"{skeleton.base_model_prefix}.{name}")
            matrix = _integer_matrix(name, tensors, quantisation)
            tensors[f"{name}.weight"] = matrix.T if isinstance(module, Conv1D) else matrix
            # AutoGPTQ gives every layer a bias.
            if getattr(module, "bias", None) is None and not tensors.get(f"{name}.bias", torch.ones(1)).any():
                del tensors[f"{name}.bias"]
        elif tensor.dtype == torch.float8_e4m3fn and key in tensors:
            scales = [tensors.pop(key + suffix) for suffix in _FP8_SCALES if key + suffix in tensors]
            _require(len(scales) == 1, key, f"it has {len(scales)} tensors of scales")
            tensors[key] = _fp8_matrix(key, tensor, scales[0], quantisation)
    for key, tensor in tensors.items():
        if tensor.dtype.itemsize == 1 and key.endswith("weight"):
            raise KVPassError(f"{key} is stored as {tensor.dtype}, which is not supported")
    return tensors
