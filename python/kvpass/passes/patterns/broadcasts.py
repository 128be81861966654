"""Moves broadcasts past pointwise ops, and folds slices that are joined or written back unchanged.

Multimodal RoPE gives a text token the same position on each of its axes, and takes some frequencies from
each. These patterns leave plain RoPE.

    %c = cos (expand %angles)
    cat (%c[0, ..., :2], %c[1, ..., 2:])    =>    cos %angles
"""

import numpy as np
from iree.compiler import ir

from kvpass.ir.axes import POINTWISE
from kvpass.ir.builder import Builder
from kvpass.ir.graph import UNKNOWN, items_of, literal, name_of, produced_by, tensor_operands
from kvpass.ir.index_maps import MOVES, is_in_order, keeps_tokens_apart, origin
from kvpass.ir.tensors import DYNAMIC, is_tensor, shape_of, type_of
from kvpass.passes.patterns import Pattern, Replacement, for_each


def _is_expanded(value: ir.Value) -> bool:
    while op := produced_by(value, *MOVES):
        if name_of(op) == "aten.expand":
            return True
        value = op.operands[0]
    return False


def _as_view(op: ir.Operation, source: ir.Value, elements: np.ndarray, shape: tuple[int, ...]) -> Replacement:
    is_view = is_in_order(source, elements) and keeps_tokens_apart(shape_of(source), shape)
    return [Builder(op).view(source, shape)] if is_view else None


def _computed_once(op: ir.Operation) -> Replacement:
    result, tensors = type_of(op.result), tensor_operands(op)
    if len(result.dynamic_axes) != 1 or not any(map(_is_expanded, tensors)):
        return None
    moved = {each: origin(each) for each in tensors}

    def is_repeated(axis: int) -> bool:
        return all(each.ndim < -axis or not np.diff(each, axis=axis).any() for _, each in moved.values())

    axes = [axis for axis in range(-result.rank, 0) if result.shape[axis] > 1 and is_repeated(axis)]
    if not axes:
        return None
    builder = Builder(op)

    def once(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape, -len(shape)))

    def first(value: ir.Value) -> ir.Value:
        (source, elements), own = moved[value], [axis for axis in axes if -axis <= type_of(value).rank]
        for axis in own:
            elements = elements.take([0], axis)
        if view := _as_view(op, source, elements, once(shape_of(value))):
            return view[0]
        for axis in own:
            value = builder.take(value, axis, [0])
        return value

    operands = [first(each) if is_tensor(each) else each for each in op.operands]
    single = builder.create(op.name, [result.with_shape(once(result.shape)).as_torch()], operands).result
    return [builder.aten("expand", result, single, result.shape, False)]


def _one_copy(op: ir.Operation) -> Replacement:
    source, elements = origin(op.result)
    is_moved = source != op.result and _is_expanded(op.result)
    return _as_view(op, source, elements, shape_of(op.result)) if is_moved else None


def _rejoined(op: ir.Operation) -> Replacement:
    pieces, axis = items_of(op.operands[0]), literal(op.operands[1])
    if axis is UNKNOWN or shape_of(op.result)[axis] == DYNAMIC:
        return None
    if not all(
        produced_by(each, *MOVES) and type_of(each).rank == type_of(op.result).rank for each in pieces
    ):
        return None
    sources, elements = zip(*map(origin, pieces), strict=True)
    if len(set(sources)) > 1:
        return None
    return _as_view(op, sources[0], np.concatenate(elements, axis), shape_of(op.result))


def _written_back(op: ir.Operation) -> Replacement:
    target, written = op.operands[:2]
    axis, *place = map(literal, op.operands[2:])
    if UNKNOWN in (axis, *place) or shape_of(target)[axis] == DYNAMIC:
        return None
    (source, there), (other, elements) = origin(target), origin(written)
    indices = place[0] if len(place) == 1 else range(shape_of(target)[axis])[slice(*place)]
    return [target] if source == other and np.array_equal(there.take(indices, axis), elements) else None


PATTERNS: dict[str, Pattern] = {
    **{name: _computed_once for name in POINTWISE if name.startswith("aten.")},
    **for_each("select.int slice.Tensor", _one_copy),
    **for_each("select_scatter slice_scatter", _written_back),
    "aten.cat": _rejoined,
}
