"""compressed-tensors: `weight` or `weight_packed`, [outputs, inputs], and its scales, zeros and order.

A config names modules as the model had them in memory, and the files may name them otherwise. So a weight's
own tensors choose among the config's schemes, and its name decides only between those that fit.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from kvpass.quantisation.config import CODE_BITS, Quantisation, QuantisationConfig
from kvpass.quantisation.formats.fp8 import checked_bits
from kvpass.quantisation.formats.parts import (
    Block,
    Tensors,
    as_grid,
    checked_groups,
    fitting_block,
    nibbles,
    require,
    scaled_matrix,
    signed_fields,
)
from kvpass.quantisation.saved_names import SavedNames
from kvpass.quantisation.tensor import POWERS_OF_TWO

_PARTS = ("packed", "scale", "zero_point", "g_idx", "shape", "global_scale")
_UNPACKED_CODES = {torch.int8: ("int8", "int4"), torch.float8_e4m3fn: ("fp8",)}


def _words_for(count: int, codes: str) -> int:
    return -(-count * CODE_BITS[codes] // 32)


def _shape_and_codes(key: str, parts: Tensors) -> tuple[Block, tuple[str, ...]]:
    """The matrix's shape, and the kinds of codes that the tensor could hold."""
    stored = parts["packed" if "packed" in parts else "unpacked"]
    require(stored.dim() == 2 and stored.numel(), key, "it is no matrix")
    rows, columns = stored.shape
    if "packed" not in parts:
        return (rows, columns), _UNPACKED_CODES[stored.dtype]
    if stored.dtype == torch.uint8:
        return (rows, 2 * columns), ("fp4",)
    require(stored.dtype == torch.int32, key, "it is not packed in int32 or in bytes")
    require("shape" in parts, key, "it lacks its weight_shape")
    shape = parts["shape"]
    is_shape = shape.shape == (2,) and shape.dtype in (torch.int32, torch.int64) and shape[0] == rows
    require(is_shape, key, "its weight_shape is wrong")
    depth = int(shape[1])
    return (rows, depth), tuple(each for each in ("int8", "int4") if _words_for(depth, each) == columns)


def _scheme(key: str, parts: Tensors, config: QuantisationConfig) -> tuple[Quantisation, Block, Block]:
    """The weight's scheme, its shape, and the block that shares a scale."""
    shape, kinds = _shape_and_codes(key, parts)
    schemes = [each for kind in kinds for each in config.schemes if each.codes == kind]
    require(schemes, key, "no config group has codes of its type and width")
    blocks = {each: block for each in schemes if (block := fitting_block(shape, parts["scale"], each))}
    require(blocks, key, f"its scales are {list(parts['scale'].shape)}")
    if (named := config.scheme_for(key.removesuffix(".weight"))) in blocks:
        return named, shape, blocks[named]
    # Unpacked codes come first as int8, which holds either kind exactly.
    (first, block), *_ = blocks.items()
    is_clear = len(set(blocks.values())) == 1 and ("packed" not in parts or len(kinds) == 1)
    require(is_clear, key, "it fits several config groups, and none of them names it")
    has_zeros = ("zero_point" in parts and any(each.has_zeros for each in blocks)) or all(
        each.has_zeros for each in blocks
    )
    is_reordered = all(each.is_reordered for each in blocks)
    return replace(first, has_zeros=has_zeros, is_reordered=is_reordered), shape, block


def _within(values: torch.Tensor, codes: str) -> bool:
    return codes == "int8" or bool(values.min() >= -8 and values.max() < 8)


def _codes(key: str, parts: Tensors, codes: str, depth: int) -> Callable[[], torch.Tensor]:
    if (packed := parts.get("packed")) is not None:
        return lambda: (
            nibbles(packed) if codes == "fp4" else signed_fields(packed, CODE_BITS[codes])[:, :depth]
        )
    unpacked = checked_bits(key, parts["unpacked"]) if codes == "fp8" else parts["unpacked"]
    require(codes == "fp8" or _within(unpacked, codes), key, "a code does not fit 4 bits")
    return lambda: unpacked


def _scales(key: str, parts: Tensors, codes: str) -> torch.Tensor:
    scales, divisor = as_grid(parts["scale"]), parts.get("global_scale")
    if scales.dtype == torch.uint8 and codes in ("fp4", "fp8"):
        scales = scales.view(POWERS_OF_TWO)
    if divisor is None:
        require(scales.dtype != torch.float8_e4m3fn, key, "it lacks its weight_global_scale")
        return scales
    is_number = divisor.numel() == 1 and divisor.is_floating_point() and scales.is_floating_point()
    require(is_number, key, "its weight_global_scale is wrong")
    return scales.float() / divisor.float().reshape(())


def _zeros(key: str, parts: Tensors, scheme: Quantisation) -> Callable[[], torch.Tensor] | None:
    if "zero_point" not in parts:
        require(not scheme.has_zeros, key, "it lacks its weight_zero_point")
        return None
    zeros, (rows, groups) = as_grid(parts["zero_point"]), as_grid(parts["scale"]).shape
    if not scheme.has_zeros:  # early releases saved them all the same
        require(not zeros.float().any(), key, "it has zero points, but its scheme is symmetric")
        return None
    if zeros.dtype == torch.int32 and zeros.shape == (_words_for(rows, scheme.codes), groups):
        return lambda: signed_fields(zeros.T, CODE_BITS[scheme.codes])[:, :rows].T
    fits = zeros.dtype == torch.int8 and zeros.shape == (rows, groups) and _within(zeros, scheme.codes)
    require(fits, key, "its weight_zero_point is wrong")
    return lambda: zeros


def _column_groups(key: str, parts: Tensors, scheme: Quantisation, depth: int) -> torch.Tensor | None:
    order, count = parts.get("g_idx"), as_grid(parts["scale"]).shape[1]
    if order is None:
        require(not scheme.is_reordered or count == 1, key, "it lacks its g_idx")
        return None
    if order.dtype == torch.int32 and (order == -1).all():  # as it starts out, if nothing is reordered
        return None
    return checked_groups(key, order, depth, count)


def _matrix(key: str, parts: Tensors, config: QuantisationConfig) -> torch.Tensor:
    scheme, shape, block = _scheme(key, parts, config)
    codes, scales = _codes(key, parts, scheme.codes, shape[1]), _scales(key, parts, scheme.codes)
    require(scales.dtype != POWERS_OF_TWO or "fp" in scheme.codes, key, f"its scales are {scales.dtype}")
    zeros, order = _zeros(key, parts, scheme), _column_groups(key, parts, scheme, shape[1])
    return scaled_matrix(key, shape, scheme.codes, codes, scales, block, zeros, order)


def _matrices(key: str, parts: Tensors, config: QuantisationConfig) -> torch.Tensor:
    stored = parts["packed" if "packed" in parts else "unpacked"]
    require("scale" in parts, key, "it has 0 tensors of scales")
    if stored.dim() != 3 or not len(stored):
        return _matrix(key, parts, config)
    # Experts, already stacked. One shape serves them all, as may one order or one global scale.
    shared = {name: each for name, each in parts.items() if name in ("shape", "g_idx") and each.dim() == 1}
    shared |= {name: each for name, each in parts.items() if name == "global_scale" and each.numel() == 1}
    if "shape" in shared:
        shared["shape"] = shared["shape"][-2:]
    own = {name: each for name, each in parts.items() if name not in shared}
    are_stacked = all(each.dim() and len(each) == len(stored) for each in own.values())
    require(are_stacked, key, "its tensors are not all for the same experts")
    return torch.stack(
        [
            _matrix(f"{key}.{at}", shared | {name: each[at] for name, each in own.items()}, config)
            for at in range(len(stored))
        ]
    )


def read_compressed_tensors(tensors: Tensors, config: QuantisationConfig, names: SavedNames) -> None:
    for saved, tensor in list(tensors.items()):
        key = saved.removesuffix("_packed")
        is_codes = key != saved or tensor.dtype in _UNPACKED_CODES
        if is_codes and not saved.endswith(("_scale", "_zero_point")):
            parts = {name: tensors.pop(f"{key}_{name}") for name in _PARTS if f"{key}_{name}" in tensors}
            tensors[key] = _matrices(key, parts if key != saved else parts | {"unpacked": tensor}, config)
