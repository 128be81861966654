"""Copies disappear, and ops that only move elements become the few that `ir/index_maps.py` follows."""

from typing import Any

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import UNKNOWN, items_of, literal, name_of, produced_by, producer
from kvpass.ir.index_maps import origin
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DTYPE_CODES, DYNAMIC, TensorType, is_tensor, shape_of, type_of
from kvpass.passes.patterns import Pattern, Replacement, for_each

SPLITS = (
    "aten.tensor_split.indices",
    "aten.split.Tensor",
    "aten.split.sizes",
    "aten.split_with_sizes",
    "aten.chunk",
)
_END_OF_ANY_AXIS = 2**62


def _copy(op: ir.Operation) -> Replacement:
    return [op.operands[0]] if op.operands[0].type == op.result.type else None


def _dropout(op: ir.Operation) -> Replacement:
    return _copy(op) if literal(op.operands[2]) is False else None


def _overwrite(op: ir.Operation) -> Replacement:
    return [op.operands[1]] if op.operands[1].type == op.result.type else None


def _expand_as(op: ir.Operation) -> Replacement:
    builder, (source, other), result = Builder(op), op.operands, type_of(op.result)
    if source.type == op.result.type:
        return [source]
    sizes = [
        builder.create(
            "torch.aten.size.int", [ir.Type.parse("!torch.int")], [other, builder.value(axis)]
        ).result
        if size == DYNAMIC
        else size
        for axis, size in enumerate(result.shape)
    ]
    return [builder.aten("expand", result, source, sizes, False)]


def _filled(op: ir.Operation) -> Replacement:
    """`x[..., columns] = number`, or `x[mask] = number`."""
    (*others, columns), (target, _, fill, adds) = items_of(op.operands[1]), op.operands
    is_mask = not others and is_tensor(columns) and type_of(columns) == TensorType(shape_of(target), "i1")
    if is_mask and literal(adds) is False and not shape_of(fill):
        return [Builder(op).aten("where.self", type_of(target), columns, fill, target)]
    is_last = len(others) == type_of(target).rank - 1 and all(literal(each) is None for each in others)
    if not is_last or literal(adds) is not False or shape_of(target)[-1] == DYNAMIC:
        return None
    if not is_constant(columns) or shape_of(fill) or type_of(columns).dtype != "si64":
        return None
    builder, marks = Builder(op), np.zeros(shape_of(target)[-1])
    marks[evaluate(columns).numpy()] = 1
    is_marked = builder.pointwise("gt.Scalar", builder.floats(marks.tolist()), 0, dtype="i1")
    return [builder.aten("where.self", type_of(target), is_marked, fill, target)]


def _conversion(op: ir.Operation) -> Replacement:
    dtype = type_of(op.result).dtype
    if name_of(op) == "aten.to.dtype" or dtype not in DTYPE_CODES:
        return _copy(op)
    return [Builder(op).convert(op.operands[0], dtype)]


def _cut(builder: Builder, value: ir.Value, axis: int, start: int, end: int) -> list[ir.Value]:
    """Pieces that make up a slice. A `cat` gives its own, so that what is cut away is not computed."""
    cat, size = produced_by(value, "aten.cat"), shape_of(value)[axis]
    if start >= end:
        return []
    if cat is None or literal(cat.operands[1]) not in (axis, axis - type_of(value).rank):
        return [value if end - start == size else builder.slice(value, axis, start, end)]
    pieces = []
    for piece in items_of(cat.operands[0]):
        size = shape_of(piece)[axis]
        pieces += _cut(
            builder, builder.convert(piece, type_of(value).dtype), axis, max(start, 0), min(end, size)
        )
        start, end = start - size, end - size
    return pieces


def _slice(op: ir.Operation) -> Replacement:
    axis, start, end, step = (literal(operand) for operand in op.operands[1:])
    if UNKNOWN in (axis, start, end, step):
        return None
    to_the_end = end is None or end >= _END_OF_ANY_AXIS
    is_whole = shape_of(op.result)[axis] != DYNAMIC or (not start and to_the_end and step == 1)
    return _copy(op) if is_whole else None


def _written(builder: Builder, target: ir.Value, source: ir.Value, axis: int, written: range) -> ir.Value:
    size, axis = shape_of(target)[axis], axis % type_of(target).rank
    if written.step > 1:
        order = [size + written.index(at) if at in written else at for at in range(size)]
        return builder.take(builder.cat([target, source], axis), axis, order)
    before = _cut(builder, target, axis, 0, written.start)
    return builder.cat([*before, source, *_cut(builder, target, axis, written.stop, size)], axis)


def _slice_scatter(op: ir.Operation) -> Replacement:
    target, source = op.operands[:2]
    axis, start, end, step = (literal(operand) for operand in op.operands[2:])
    if UNKNOWN in (axis, start, end, step) or type_of(source).dtype != type_of(target).dtype:
        return None
    size = shape_of(target)[axis]
    if size == DYNAMIC and not start and step == 1 and (end is None or end >= _END_OF_ANY_AXIS):
        return [source]
    if size == DYNAMIC:
        return None
    written = range(size)[start:end:step]
    return [_written(Builder(op), target, source, axis, written) if written else target]


def _select_scatter(op: ir.Operation) -> Replacement:
    (target, source), axis, index = op.operands[:2], literal(op.operands[2]), literal(op.operands[3])
    if UNKNOWN in (axis, index) or type_of(source).dtype != type_of(target).dtype:
        return None
    if (size := shape_of(target)[axis]) == DYNAMIC or len(type_of(target).dynamic_axes) > 1:
        return None
    row = Builder(op).view(source, type_of(target).with_size(axis, 1).shape)
    return [_written(Builder(op), target, row, axis, range(index % size, index % size + 1))]


def _repeat_interleave(op: ir.Operation) -> Replacement:
    source, repeats, axis = op.operands[0], literal(op.operands[1]), literal(op.operands[2])
    if not isinstance(repeats, int) or not isinstance(axis, int) or shape_of(source)[axis] == DYNAMIC:
        return None
    return [Builder(op).take(source, axis, np.arange(shape_of(source)[axis]).repeat(repeats).tolist())]


def _repeat(op: ir.Operation) -> Replacement:
    value, repeats = op.operands[0], literal(op.operands[1])
    if not isinstance(repeats, list) or len(type_of(value).dynamic_axes) > 1:
        return None
    shape = (1,) * (len(repeats) - type_of(value).rank) + shape_of(value)
    if any(
        count is UNKNOWN or (size == DYNAMIC and count != 1)
        for size, count in zip(shape, repeats, strict=True)
    ):
        return None
    value = Builder(op).view(value, shape)
    for axis, count in enumerate(repeats):
        if count != 1 and shape[axis] == 1:
            result = type_of(value).with_size(axis, count)
            value = Builder(op).aten("expand", result, value, result.shape, False)
        elif count != 1:
            value = Builder(op).take(value, axis, [*range(shape_of(value)[axis])] * count)
    return [value]


def _stack(op: ir.Operation) -> Replacement:
    builder, axis, result = Builder(op), literal(op.operands[1]), type_of(op.result)
    pieces = items_of(op.operands[0])
    if axis is UNKNOWN or len(result.dynamic_axes) > 1 or not all(map(is_tensor, pieces)):
        return None
    shape = result.with_size(axis, 1).shape
    return [builder.cat([builder.view(builder.convert(each, result.dtype), shape) for each in pieces], axis)]


def _is_non_negative(ids: ir.Value) -> bool:
    """True for an argument or an `arange`, plus constants that are not negative."""
    op = producer(origin(ids)[0])
    if op is None or name_of(op) == "aten.arange":
        return True
    if name_of(op) == "aten.add.Scalar":
        return _are_non_negative(*op.operands[1:]) and _is_non_negative(op.operands[0])
    if name_of(op) == "aten.arange.start_step":
        return _are_non_negative(op.operands[0], op.operands[2])
    return name_of(op) == "aten.arange.start" and _are_non_negative(op.operands[0])


def _are_non_negative(*values: ir.Value) -> bool:
    return all(isinstance(number, int) and number >= 0 for number in map(literal, values))


def _table_rows(op: ir.Operation) -> Replacement:
    """`table[positions]`. Other indices might be negative, which an embedding does not count from the end."""
    table, (ids, *others) = op.operands[0], items_of(op.operands[1])
    if others or not is_tensor(ids) or type_of(ids).dtype != "si64" or type_of(table).rank != 2:
        return None
    if not is_constant(table) or not _is_non_negative(ids):
        return None
    return [Builder(op).aten("embedding", type_of(op.result), table, ids, -1, False, False)]


def _table_columns(op: ir.Operation) -> Replacement:
    """`table.gather(1, positions)`, of a table with one row."""
    builder, (table, axis, ids) = Builder(op), op.operands[:3]
    if shape_of(ids) != (1, DYNAMIC) or shape_of(table)[0] != 1 or literal(axis) not in (1, -1):
        return None
    if not is_constant(table) or not _is_non_negative(ids):
        return None
    return [builder.aten("index_select", type_of(op.result), table, 1, builder.view(ids, (DYNAMIC,)))]


def _reversed_axes(op: ir.Operation) -> Replacement:
    return [Builder(op).permute(op.operands[0], range(type_of(op.result).rank)[::-1])]


def _transpose(op: ir.Operation) -> Replacement:
    order = list(range(type_of(op.result).rank))
    first, second = [literal(operand) for operand in op.operands[1:]] or (-2, -1)
    if UNKNOWN in (first, second) or len(order) < 2:
        return None
    order[first], order[second] = order[second], order[first]
    return [Builder(op).permute(op.operands[0], order)]


def _permute(op: ir.Operation) -> Replacement:
    inner = produced_by(op.operands[0], "aten.permute")
    return None if inner is None else [Builder(op).permute(op.operands[0], literal(op.operands[1]))]


def _view(op: ir.Operation) -> Replacement:
    """With -1 for the token count, a view is right for any number of tokens and needs no size ops."""
    shape, source = shape_of(op.result), op.operands[0]
    if shape.count(DYNAMIC) > 1:
        return None
    if inner := produced_by(source, "aten.view"):
        source = inner.operands[0]
    elif name_of(op) == "aten.view" and literal(op.operands[1]) == list(shape) != list(shape_of(source)):
        return None
    return [Builder(op).view(source, shape)]


def _cat(op: ir.Operation) -> Replacement:
    pieces, axis = items_of(op.operands[0]), literal(op.operands[1])
    filled = [piece for piece in pieces if is_tensor(piece) and 0 not in shape_of(piece)]
    is_plain = axis is not UNKNOWN and all(map(is_tensor, pieces)) and shape_of(op.result)[axis] != DYNAMIC
    return [Builder(op).cat(filled, axis)] if is_plain and 0 < len(filled) < len(pieces) else None


def cat_after_tokens(op: ir.Operation) -> Replacement:
    """Moves a `cat`'s axis after the tokens. IREE fails on an earlier one where the token count is fixed."""
    result, axis = type_of(op.result), literal(op.operands[1])
    if axis is UNKNOWN or len(result.dynamic_axes) != 1 or axis % result.rank >= result.dynamic_axes[0]:
        return None
    builder, (tokens,), order = Builder(op), result.dynamic_axes, list(range(result.rank))
    order.insert(tokens, order.pop(axis))
    pieces = [
        builder.permute(builder.convert(each, result.dtype), order) for each in items_of(op.operands[0])
    ]
    return [builder.permute(builder.cat(pieces, tokens), np.argsort(order).tolist())]


def _unpacked(op: ir.Operation) -> Replacement:
    if unbind := produced_by(op.operands[0], "aten.unbind.int"):
        source, along = unbind.operands
        return [
            Builder(op).aten("select.int", type_of(result), source, along, index)
            for index, result in enumerate(op.results)
        ]
    split = produced_by(op.operands[0], *SPLITS)
    axis: Any = UNKNOWN if split is None else literal(split.operands[2])
    if split is None or axis is UNKNOWN or shape_of(split.operands[0])[axis] == DYNAMIC:
        return None
    pieces, start = [], 0
    for result in op.results:
        pieces.append(Builder(op).slice(split.operands[0], axis, start, start + shape_of(result)[axis]))
        start += shape_of(result)[axis]
    return pieces


PATTERNS: dict[str, Pattern] = {
    **for_each("alias clone contiguous detach expand lift_fresh_copy", _copy),
    **for_each("to.device to.dtype to.dtype_layout to.other _to_copy type_as", _conversion),
    **for_each(
        "view reshape _unsafe_view view_as reshape_as flatten.using_ints unflatten.int squeeze.dims", _view
    ),
    **for_each("transpose.int t mT", _transpose),
    "aten.cat": _cat,
    "aten.copy": _overwrite,
    "aten.dropout": _dropout,
    "aten.expand_as": _expand_as,
    "aten.index_put": _filled,
    "aten.gather": _table_columns,
    "aten.index.Tensor": _table_rows,
    "aten.numpy_T": _reversed_axes,
    "aten.permute": _permute,
    "aten.repeat": _repeat,
    "aten.repeat_interleave.self_int": _repeat_interleave,
    "aten.select_scatter": _select_scatter,
    "aten.slice.Tensor": _slice,
    "aten.slice_scatter": _slice_scatter,
    "aten.stack": _stack,
    "prims.convert_element_type": _conversion,
    "prim.ListUnpack": _unpacked,
}
