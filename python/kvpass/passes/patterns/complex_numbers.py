"""Complex numbers become pairs of reals, so that RoPE as a complex product is interleaved RoPE.

view_as_real (view_as_complex %x * polar(1, %angles))    =>    %x * cos + (-%x[1], %x[0], ...) * sin

A table is carried along as `aten.complex` of its two parts, until the product takes it apart.
"""

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import literal, produced_by
from kvpass.ir.index_maps import MOVES
from kvpass.ir.tensors import DYNAMIC, TensorType, shape_of, type_of
from kvpass.passes.patterns import Pattern, Replacement

_COMPLEX = "aten.complex"


def _polar(op: ir.Operation) -> Replacement:
    builder, (length, angle) = Builder(op), op.operands
    parts = [builder.pointwise(name, angle) for name in ("cos", "sin")]
    if not produced_by(length, "aten.ones_like") or length.type != angle.type:
        parts = [builder.pointwise("mul.Tensor", each, length) for each in parts]
    return [builder.aten("complex", type_of(op.result), *parts)]


def _on_each_part(op: ir.Operation) -> Replacement:
    number, *others = op.operands
    parts = produced_by(number, _COMPLEX)
    if parts is None or parts.operands[0].type != parts.operands[1].type:
        return None
    builder, real = Builder(op), type_of(parts.operands[0]).with_shape(shape_of(op.result)).as_torch()
    results = [builder.create(op.name, [real], [part, *others]).result for part in parts.operands]
    return [builder.aten("complex", type_of(op.result), *results)]


def _scaled(op: ir.Operation) -> Replacement:
    return _on_each_part(op) if isinstance(literal(op.operands[1]), int | float) else None


def _rotated(builder: Builder, pairs: ir.Value, table: ir.Operation) -> ir.Value:
    *leading, count, _ = shape_of(pairs)
    while view := produced_by(pairs, "aten.view"):
        pairs = view.operands[0]
    heads, half = builder.view(pairs, (*leading, 2 * count)), TensorType((*leading, count))
    real, imaginary = (builder.aten("slice.Tensor", half, heads, -1, at, 2 * count, 2) for at in (0, 1))
    columns = [builder.view(each, (*half.shape, 1)) for each in (builder.pointwise("neg", imaginary), real)]
    swapped = builder.view(builder.cat(columns, -1), shape_of(heads))
    cos, sin = (builder.take(part, -1, np.arange(count).repeat(2).tolist()) for part in table.operands)
    return builder.add(
        builder.pointwise("mul.Tensor", heads, cos), builder.pointwise("mul.Tensor", swapped, sin)
    )


def _product(op: ir.Operation) -> Replacement:
    product = produced_by(op.operands[0], "aten.mul.Tensor")
    if product is None or type_of(op.result).dtype != "f32" or len(type_of(op.result).dynamic_axes) > 1:
        return None
    for first, second in (product.operands, list(product.operands)[::-1]):
        pairs, table = produced_by(first, "aten.view_as_complex"), produced_by(second, _COMPLEX)
        if not pairs or not table or pairs.operands[0].type != op.result.type:
            continue
        if all(shape_of(part)[-1:] == shape_of(first)[-1:] != (DYNAMIC,) for part in table.operands):
            return [Builder(op).view(_rotated(Builder(op), pairs.operands[0], table), shape_of(op.result))]
    return None


PATTERNS: dict[str, Pattern] = {
    **dict.fromkeys(MOVES, _on_each_part),
    "aten.mul.Scalar": _scaled,
    "aten.polar": _polar,
    "aten.view_as_real": _product,
}
