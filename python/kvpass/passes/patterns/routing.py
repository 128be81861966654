"""A router's top-k, argmax, gather and scatter become comparisons and sums.

Those plainly treat each token on its own, and need no sort on any target. They cost the square of the
number of experts, which is little beside one expert. They count in f32, as Vulkan may have no i64.
"""

import math

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import UNKNOWN, items_of, literal, name_of, produced_by
from kvpass.ir.index_maps import origin
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DYNAMIC, TensorType, carries_tokens, shape_of, type_of
from kvpass.passes.patterns import Pattern, Replacement, for_each


def _is_per_token_choice(source: ir.Value, axis: ir.Value, other: ir.Value) -> bool:
    """Whether `axis` is the last and is static, and `other` differs from `source` only along it."""
    shape, others = shape_of(source), shape_of(other)
    is_last = literal(axis) in (-1, len(shape) - 1)
    return (
        carries_tokens(source)
        and is_last
        and DYNAMIC not in (shape[-1], others[-1])
        and shape[:-1] == others[:-1]
    )


def _as_column(builder: Builder, value: ir.Value) -> ir.Value:
    return builder.view(value, (*shape_of(value), 1))


def _as_row(builder: Builder, value: ir.Value) -> ir.Value:
    return builder.view(value, (*shape_of(value)[:-1], 1, shape_of(value)[-1]))


def _one_hot(builder: Builder, indices: ir.Value, count: int) -> ir.Value:
    return builder.pointwise(
        "eq.Tensor",
        _as_column(builder, builder.convert(indices, "f32")),
        builder.floats(range(count)),
        dtype="i1",
    )


def _sum(builder: Builder, value: ir.Value, axis: int, dtype: str) -> ir.Value:
    shape = list(shape_of(value))
    del shape[axis]
    return builder.aten("sum.dim_IntList", TensorType(tuple(shape), dtype), value, [axis], False, None)


def _gathered(builder: Builder, source: ir.Value, chosen: ir.Value) -> ir.Value:
    picked = builder.pointwise("where.ScalarOther", chosen, _as_row(builder, source), 0)
    return _sum(builder, picked, -1, type_of(source).dtype)


def _topk(op: ir.Operation) -> Replacement:
    source, _, axis, largest, _ = op.operands
    if not _is_per_token_choice(source, axis, op.results[0]) or literal(largest) is UNKNOWN:
        return None
    builder, count, kept = Builder(op), shape_of(source)[-1], shape_of(op.results[0])[-1]

    def test(name: str, left: ir.Value, right: ir.Value) -> ir.Value:
        return builder.pointwise(name, left, right, dtype="i1")

    own = _as_column(builder, source)
    others = _as_row(builder, source)
    numbers = builder.floats(range(count))
    wins_tie = test(
        "logical_and",
        test("eq.Tensor", others, own),
        test("lt.Tensor", numbers, _as_column(builder, numbers)),
    )
    is_ahead = test(
        "logical_or", test("gt.Tensor" if literal(largest) else "lt.Tensor", others, own), wins_tie
    )
    ranks = _sum(builder, builder.convert(is_ahead, "f32"), -1, "f32")
    chosen = test("eq.Tensor", _as_row(builder, ranks), _as_column(builder, builder.floats(range(kept))))
    # A maximum, not a sum: all NaNs get rank 0, and the index must stay in range.
    candidates = builder.pointwise("where.ScalarOther", chosen, numbers, 0)
    indices = builder.aten("amax", TensorType(shape_of(op.results[1])), candidates, [-1], False)
    return [_gathered(builder, source, chosen), builder.convert(indices, "si64")]


def _gather(op: ir.Operation) -> Replacement:
    source, axis, indices, _ = op.operands
    if not _is_per_token_choice(source, axis, indices) or type_of(source).dtype == "i1":
        return None
    return [_gathered(Builder(op), source, _one_hot(Builder(op), indices, shape_of(source)[-1]))]


def _is_hit(builder: Builder, chosen: ir.Value) -> ir.Value:
    hits = _sum(builder, builder.convert(chosen, "f32"), -2, "f32")
    return builder.pointwise("gt.Scalar", hits, 0, dtype="i1")


def _scatter_value(op: ir.Operation) -> Replacement:
    source, axis, indices, value = op.operands
    if not _is_per_token_choice(source, axis, indices):
        return None
    builder = Builder(op)
    is_hit = _is_hit(builder, _one_hot(builder, indices, shape_of(source)[-1]))
    return [builder.aten("masked_fill.Scalar", type_of(source), source, is_hit, value)]


def _scatter_source(op: ir.Operation) -> Replacement:
    """Of equal indices torch leaves it open which one counts. Here it is the largest value."""
    target, axis, indices, source = op.operands[:4]
    is_alike = shape_of(source) == shape_of(indices) and type_of(source).dtype == "f32"
    if not _is_per_token_choice(target, axis, indices) or not is_alike:
        return None
    builder, result = Builder(op), type_of(target)
    chosen, column = _one_hot(builder, indices, result.shape[-1]), _as_column(builder, source)
    if name_of(op) == "aten.scatter_add":
        spread = builder.pointwise("where.ScalarOther", chosen, column, 0)
        return [builder.add(target, _sum(builder, spread, -2, "f32"))]
    spread = builder.pointwise("where.ScalarOther", chosen, column, -math.inf)
    written = builder.aten("amax", result, spread, [-2], False)
    return [builder.pointwise("where.self", _is_hit(builder, chosen), written, target)]


def _extreme(op: ir.Operation) -> Replacement:
    """`max.dim`, `argmax` and the like: the value, and the first index that has it."""
    source, axis, _ = op.operands
    if not _is_per_token_choice(source, axis, source) or type_of(source).dtype != "f32":
        return None
    builder, kept = Builder(op), type_of(source).with_size(-1, 1)
    last = shape_of(source)[-1] - 1
    best = builder.aten("amax" if "max" in name_of(op) else "amin", kept, source, [-1], True)
    is_best = builder.pointwise("eq.Tensor", source, best, dtype="i1")
    # Nothing equals a NaN, and the index must stay in range.
    candidates = builder.pointwise("where.ScalarOther", is_best, builder.floats(range(last + 1)), last)
    index = builder.convert(builder.aten("amin", kept, candidates, [-1], True), "si64")
    return [builder.view(each, shape_of(op.results[0])) for each in (best, index)[-len(op.results) :]]


def _table_entries(op: ir.Operation) -> Replacement:
    """`table[chosen]`, with a number or a row for each expert."""
    table, (indices, *others) = op.operands[0], items_of(op.operands[1])
    if others or not carries_tokens(indices) or type_of(indices).dtype != "si64" or not is_constant(table):
        return None
    # Only for a router's choices, which are in range. Positions could run past the table unnoticed.
    choice = produced_by(origin(indices)[0], "aten.to.dtype")
    is_chosen = choice is not None and produced_by(choice.operands[0], "aten.amax", "aten.amin")
    if not is_chosen or type_of(table).rank > 2 or type_of(table).dtype != "f32":
        return None
    builder, count = Builder(op), shape_of(table)[0]
    if type_of(table).rank == 2:
        return [builder.aten("embedding", type_of(op.result), table, indices, -1, False, False)]
    picked = builder.pointwise("where.ScalarOther", _one_hot(builder, indices, count), table, 0)
    return [_sum(builder, picked, -1, "f32")]


def _one_hot_op(op: ir.Operation) -> Replacement:
    indices, count = op.operands[0], shape_of(op.result)[-1]
    if not carries_tokens(indices) or count == DYNAMIC:
        return None
    return [Builder(op).convert(_one_hot(Builder(op), indices, count), type_of(op.result).dtype)]


PATTERNS: dict[str, Pattern] = {
    **for_each("max.dim min.dim argmax argmin", _extreme),
    **for_each("scatter.src scatter_add", _scatter_source),
    "aten.index.Tensor": _table_entries,
    "aten.one_hot": _one_hot_op,
    "aten.topk": _topk,
    "aten.gather": _gather,
    "aten.scatter.value": _scatter_value,
}
