"""Keeps a quantised weight packed for generated code, which dequantises it on the fly."""

from collections.abc import Mapping
from math import prod

import numpy as np
import torch
from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.tensors import TensorType, shape_of
from kvpass.quantisation.config import CODE_BITS, ZERO_STEPS
from kvpass.quantisation.packing import Arrangement, as_matrices, split
from kvpass.quantisation.tensor import QuantisedTensor

_FLOAT_CODES = {"fp8": (3, 2.0**-9), "fp4": (1, 0.5)}  # the bits of a mantissa, and the least step


def part_types(shape: tuple[int, ...], arrangement: Arrangement, narrow: bool) -> dict[str, TensorType]:
    layout = arrangement.layout
    groups = (prod(shape[:-1]), layout.groups)
    scale_dtype = "bf16" if layout.scale_dtype == "e8m0" else layout.scale_dtype
    types = {
        "words": TensorType((*groups, layout.group * layout.bits // 32, 1), "si32"),
        "scales": TensorType((*groups, 1, 1), scale_dtype if narrow else "f32"),
        "lifts": TensorType((32 // layout.bits,), "si32"),
    }
    if layout.has_zeros:
        types["zeros"] = TensorType((*groups, 1, 1), "si8" if narrow else "si32")
    if layout.has_order:
        types["places"] = TensorType((len(arrangement.order), 1, shape[-1]), "si64")
    return {f".{name}": each for name, each in types.items()}


def parts_of(tensor: QuantisedTensor, arrangement: Arrangement) -> dict[str, torch.Tensor]:
    layout = arrangement.layout
    parts = split(as_matrices(tensor), arrangement) | {
        "lifts": 32 - layout.bits - torch.tensor(layout.shifts),
        "places": torch.from_numpy(np.argsort(arrangement.order)[:, : tensor.shape[-1]]),
    }
    return {f".{name}": each for name, each in parts.items()}


def _float_values(builder: Builder, codes: ir.Value, kind: str) -> ir.Value:
    """Decodes FP8 or FP4 codes, given as signed integers. A subnormal has the step of exponent 1."""
    (mantissa_bits, least_step), magnitudes = _FLOAT_CODES[kind], 2.0 ** (CODE_BITS[kind] - 1)
    bits = builder.convert(codes, "f32")
    magnitude = builder.pointwise("remainder.Scalar", bits, magnitudes)
    exponent = builder.pointwise("floor", builder.pointwise("div.Scalar", magnitude, 2.0**mantissa_bits))
    doublings = builder.pointwise("clamp_min", builder.pointwise("sub.Scalar", exponent, 1.0, 1), 0.0)
    steps = builder.convert(builder.pointwise("sub.Tensor", magnitude, doublings, 2**mantissa_bits), "si32")
    value = builder.pointwise("bitwise_left_shift.Tensor", steps, builder.convert(doublings, "si32"))
    sign = builder.pointwise(
        "div.Scalar", builder.pointwise("sub.Tensor", bits, magnitude, 1), magnitudes / 2
    )
    factor = builder.pointwise("mul.Scalar", builder.pointwise("add.Scalar", sign, 1.0, 1), least_step)
    return builder.pointwise("mul.Tensor", builder.convert(value, "f32"), factor)


def build_unpacking(
    builder: Builder, shape: tuple[int, ...], arrangement: Arrangement, parts: Mapping[str, ir.Value]
) -> ir.Value:
    layout, matrices = arrangement.layout, len(arrangement.order)
    top = builder.pointwise("bitwise_left_shift.Tensor", parts[".words"], parts[".lifts"])
    codes = builder.pointwise("__rshift__.Scalar", top, 32 - layout.bits)
    is_float = layout.codes in _FLOAT_CODES
    values = _float_values(builder, codes, layout.codes) if is_float else builder.convert(codes, "f32")
    if layout.has_zeros:
        zeros = builder.convert(parts[".zeros"], "f32")
        values = builder.pointwise("sub.Tensor", values, zeros, 1 / ZERO_STEPS[layout.codes])
    values = builder.pointwise("mul.Tensor", values, builder.convert(parts[".scales"], "f32"))
    padded = builder.view(values, (matrices, shape[-2], layout.groups * layout.group))
    if not layout.has_order:
        return builder.view(builder.take(padded, 2, range(shape[-1])), shape)
    result = TensorType((*shape_of(padded)[:2], shape[-1]))
    places = builder.aten("expand", TensorType(result.shape, "si64"), parts[".places"], result.shape, False)
    return builder.view(builder.aten("gather", result, padded, 2, places, False), shape)
