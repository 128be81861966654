"""A router's top-k, gather and scatter become comparisons and sums.

Those plainly treat each token on its own, and need no sort on any target. They cost the square of the
number of experts, which is little beside one expert. They count in f32, as Vulkan may have no i64.
"""

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import UNKNOWN, literal
from kvpass.ir.tensors import DYNAMIC, TensorType, carries_tokens, shape_of, type_of
from kvpass.passes.spellings import Pattern, Replacement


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

    own, others, numbers = (
        _as_column(builder, source),
        _as_row(builder, source),
        builder.floats(range(count)),
    )
    wins_tie = test(
        "logical_and",
        test("eq.Tensor", others, own),
        test("lt.Tensor", numbers, _as_column(builder, numbers)),
    )
    is_ahead = test(
        "logical_or", test("gt.Tensor" if literal(largest) else "lt.Tensor", others, own), wins_tie
    )
    places = _sum(builder, builder.convert(is_ahead, "f32"), -1, "f32")
    chosen = test("eq.Tensor", _as_row(builder, places), _as_column(builder, builder.floats(range(kept))))
    # The largest and not the sum: NaNs all take first place, and an index must stay in range.
    candidates = builder.pointwise("where.ScalarOther", chosen, numbers, 0)
    indices = builder.aten("amax", TensorType(shape_of(op.results[1])), candidates, [-1], False)
    return [_gathered(builder, source, chosen), builder.convert(indices, "si64")]


def _gather(op: ir.Operation) -> Replacement:
    source, axis, indices, _ = op.operands
    if not _is_per_token_choice(source, axis, indices) or type_of(source).dtype == "i1":
        return None
    return [_gathered(Builder(op), source, _one_hot(Builder(op), indices, shape_of(source)[-1]))]


def _scatter_value(op: ir.Operation) -> Replacement:
    source, axis, indices, value = op.operands
    if not _is_per_token_choice(source, axis, indices):
        return None
    builder = Builder(op)
    hits = _sum(builder, builder.convert(_one_hot(builder, indices, shape_of(source)[-1]), "f32"), -2, "f32")
    is_hit = builder.pointwise("gt.Scalar", hits, 0, dtype="i1")
    return [builder.aten("masked_fill.Scalar", type_of(source), source, is_hit, value)]


PATTERNS: dict[str, Pattern] = {
    "aten.topk": _topk,
    "aten.gather": _gather,
    "aten.scatter.value": _scatter_value,
}
