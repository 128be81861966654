"""Recognises attention written out as matmul, softmax and matmul."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from iree.compiler import ir

from kvpass.ir.attention import Attention
from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import UNKNOWN, ancestors, items_of, literal, name_of, produced_by, producer, users
from kvpass.ir.index_maps import dense_array, numbered, per_token
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DYNAMIC, is_tensor, shape_of, type_of

_MATMULS = ("aten.matmul", "aten.bmm")
_SOFTMAXES = ("aten.softmax.int", "aten._softmax", "aten._safe_softmax")
_RESHAPES = ("aten.view", "aten.reshape", "aten._unsafe_view", "aten.unsqueeze", "aten.squeeze.dim")

# A score this low leaves a weight that f32 cannot tell from 0.
HIDDEN = -1e4
_LOWEST = -1e38


class NoMatchError(Exception):
    """A softmax between matmuls that is not attention as we know it."""


@dataclass(frozen=True)
class _Mask:
    """`value` * `factor` is added to the scores; or, with `visible_if`, `value` picks scores or `factor`."""

    value: ir.Value
    factor: float
    visible_if: bool | None = None


@dataclass(frozen=True)
class _Scores:
    """What has been peeled off the softmax's input so far."""

    factor: float = 1.0
    soft_cap: float | None = None
    masks: tuple[_Mask, ...] = ()

    def masked(self, op: ir.Operation, mask: _Mask) -> "_Scores":
        if self.soft_cap is not None:
            raise NoMatchError(f"{name_of(op)} masks the scores before their soft cap")
        return replace(self, masks=(*self.masks, mask))


def _without_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1:] if len(shape) == 4 and shape[0] == 1 else shape


def _skip_batch_reshapes(value: ir.Value) -> ir.Value:
    """[1, heads, ...] and [heads, ...] are the same thing."""
    while op := produced_by(value, *_RESHAPES, "aten.expand"):
        if _without_batch(shape_of(op.operands[0])) != _without_batch(shape_of(value)):
            break
        value = op.operands[0]
    return value


def _scalar(value: ir.Value) -> float | None:
    """A number given as a scalar or as a tensor of one element."""
    if not is_tensor(value):
        return None if literal(value) in (UNKNOWN, None) else float(literal(value))
    if any(size != 1 for size in shape_of(value)):
        return None
    try:
        return float(evaluate(value))
    except RefusalError:
        return None


def _holds_scores(value: ir.Value) -> bool:
    """Whether a value is made from a tokens-by-tokens matmul, as no mask is."""

    def is_not_square(op: ir.Operation) -> bool:
        return not is_tensor(op.results[0]) or shape_of(op.results[0])[-2:] != (DYNAMIC, DYNAMIC)

    ops = ancestors([value], stop=is_not_square)
    return any(name_of(op) in _MATMULS and not is_not_square(op) for op in ops)


def _hides_zeros_of(mask: _Mask, kept: ir.Value) -> bool:
    """In scores * kept - 1e4 * (1 - kept), with a table of 0 and 1, the first product changes nothing."""
    scaled = produced_by(mask.value, "aten.mul.Scalar") if mask.visible_if is None else None
    others = scaled and produced_by(scaled.operands[0], "aten.rsub.Scalar")
    if (
        not scaled
        or not others
        or others.operands[0] != kept
        or [*map(literal, others.operands[1:])] != [1, 1]
    ):
        return False
    while cut := produced_by(kept, "aten.slice.Tensor"):
        kept = cut.operands[0]
    table = dense_array(kept)
    is_hiding = mask.factor * (_scalar(scaled.operands[1]) or 0) <= HIDDEN
    return is_hiding and table is not None and bool(np.isin(table, (0, 1)).all())


def _peel(op: ir.Operation, scores: _Scores) -> tuple[ir.Value, _Scores]:
    """Folds one op between the first matmul and the softmax into `scores`, and returns its input scores."""
    name, operands = name_of(op), list(op.operands)
    if name in ("aten.mul.Tensor", "aten.add.Tensor") and not _holds_scores(operands[0]):
        is_symmetric = name == "aten.mul.Tensor" or literal(operands[2]) == 1
        operands[:2] = operands[1::-1] if is_symmetric else operands[:2]
    if name.startswith(("aten.mul.", "aten.div.")) and len(operands) == 2 and (by := _scalar(operands[1])):
        return operands[0], replace(scores, factor=scores.factor * (by if "mul" in name else 1 / by))
    if name in ("aten.max.other", "aten.maximum") and (_scalar(operands[1]) or 0) < _LOWEST:
        return operands[0], scores  # it only keeps hidden scores finite
    if name == "aten.mul.Tensor" and any(_hides_zeros_of(mask, operands[1]) for mask in scores.masks):
        return operands[0], scores
    if name == "aten.tanh" and scores.soft_cap is None and scores.factor > 0:
        return operands[0], replace(scores, soft_cap=scores.factor)
    sign = {"aten.add.Tensor": 1, "aten.sub.Tensor": -1}.get(name)
    if sign and (alpha := _scalar(operands[2])) and not _holds_scores(operands[1]):
        return operands[0], scores.masked(op, _Mask(operands[1], scores.factor * sign * alpha))
    if name.startswith("aten.masked_fill.") and (fill := _scalar(operands[2])) is not None:
        return operands[0], scores.masked(op, _Mask(operands[1], scores.factor * fill, visible_if=False))
    if name.startswith("aten.where.") and len(operands) == 3:
        visible_if = _holds_scores(operands[1])
        kept, fill = operands[1 if visible_if else 2], _scalar(operands[2 if visible_if else 1])
        if fill is not None:
            return kept, scores.masked(op, _Mask(operands[0], scores.factor * fill, visible_if))
    raise NoMatchError(f"its scores pass through {name}")


def _is_along_keys(op: ir.Operation, position: int) -> bool:
    last = type_of(op.results[0]).rank - 1
    return literal(op.operands[position]) in (-1, last, [-1], [last])


def _without_max_subtraction(scores: ir.Value) -> ir.Value:
    """Subtracting each row's largest score does not change its softmax."""
    lowered = produced_by(scores, "aten.sub.Tensor")
    if lowered is None or (row_max := produced_by(lowered.operands[1], "aten.max.dim", "aten.amax")) is None:
        return scores
    is_own_max = [row_max.operands[0], row_max.results[0]] == list(lowered.operands[:2])
    is_by_row = _is_along_keys(row_max, 1) and literal(row_max.operands[2]) is True
    return lowered.operands[0] if is_own_max and is_by_row else scores


def _split_off_sinks(joined: ir.Value, cut: ir.Operation) -> tuple[ir.Value, ir.Value]:
    """softmax(cat(scores, sinks))[..., :-1]: the scores, and the sinks' column."""
    cat = produced_by(joined, "aten.cat")
    drops_last = _is_along_keys(cut, 1) and [*map(literal, cut.operands[2:])] in ([0, -1, 1], [None, -1, 1])
    if cat is None or not drops_last or not _is_along_keys(cat, 1) or len(items_of(cat.operands[0])) != 2:
        raise NoMatchError("only a part of it is used")
    scores, column = items_of(cat.operands[0])
    is_column = shape_of(column)[-2:] == (DYNAMIC, 1) and type_of(column).dtype == "f32"
    if not is_column or not is_constant(_before_expanding(column)):
        raise NoMatchError("its last column is not one constant for each head")
    return _skip_batch_reshapes(scores), column


def _before_expanding(value: ir.Value) -> ir.Value:
    expand = produced_by(value, "aten.expand")
    return value if expand is None else expand.operands[0]


def _for_each_head(builder: Builder, column: ir.Value) -> ir.Value:
    source = _before_expanding(column)
    elements = np.broadcast_to(numbered(source), per_token(shape_of(column)))
    return builder.take(builder.view(source, (numbered(source).size,)), 0, elements.ravel().tolist())


def _additive(builder: Builder, mask: _Mask) -> ir.Value:
    if mask.visible_if is None:
        value = builder.convert(mask.value, "f32")
        return value if mask.factor == 1 else builder.pointwise("mul.Scalar", value, mask.factor)
    fills = (0.0, float("-inf")) if mask.visible_if else (float("-inf"), 0.0)
    return builder.pointwise("where.Scalar", mask.value, *fills, dtype="f32")


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """Splits off a scalar factor, which would hide that the keys are copies of fewer heads."""
    scaling = produced_by(_skip_batch_reshapes(value), "aten.mul.Scalar")
    if scaling and scaling.operands[0].type == scaling.result.type and (by := _scalar(scaling.operands[1])):
        return scaling.operands[0], by
    return value, 1.0


def _with_batch(builder: Builder, value: ir.Value) -> ir.Value:
    value = _skip_batch_reshapes(value)
    return builder.view(value, (1, *shape_of(value))) if type_of(value).rank == 3 else value


def _transposed(builder: Builder, value: ir.Value) -> ir.Value:
    value = _skip_batch_reshapes(value)
    rank = type_of(value).rank
    return builder.permute(value, [*range(rank - 2), rank - 1, rank - 2])


def match_sink_gate(matmul: ir.Operation) -> tuple[ir.Operation, ir.Value] | None:
    """attention * sigmoid(logsumexp(scores) - sinks) is attention with sinks. Returns the mul and those."""
    softmax, (product, *others) = produced_by(matmul.operands[0], *_SOFTMAXES), users(matmul.result)
    if softmax is None or others or name_of(product) != "aten.mul.Tensor" or type_of(matmul.result).rank != 4:
        return None
    column = product.operands[product.operands[0] == matmul.result]
    unsqueezed = produced_by(column, *_RESHAPES)
    gate = unsqueezed and produced_by(unsqueezed.operands[0], "aten.sigmoid")
    margin = gate and produced_by(gate.operands[0], "aten.sub.Tensor")
    total = margin and produced_by(margin.operands[0], "aten.logsumexp")
    if (
        not margin
        or not total
        or total.operands[0] != softmax.operands[0]
        or literal(margin.operands[2]) != 1
    ):
        return None
    sinks, heads = margin.operands[1], shape_of(matmul.result)[1]
    is_by_head = shape_of(column) == (1, heads, DYNAMIC, 1) and shape_of(sinks)[-2:] == (heads, 1)
    if (
        not is_by_head
        or not is_constant(sinks)
        or [*map(literal, total.operands[1:])] not in ([[-1], False], [[3], False])
    ):
        return None
    return product, Builder(product).view(sinks, (heads,))


def match_softmax_attention(matmul: ir.Operation) -> Attention | None:
    """The attention that ends in this matmul; None if no tokens-by-tokens softmax feeds it."""
    weights = _skip_batch_reshapes(matmul.operands[0])
    cut = produced_by(weights, "aten.slice.Tensor")
    softmax = produced_by(weights if cut is None else cut.operands[0], *_SOFTMAXES)
    if softmax is None or shape_of(softmax.result)[-2:] != (DYNAMIC, DYNAMIC):
        return None
    if not _is_along_keys(softmax, 1):
        raise NoMatchError("it is not along the keys")
    value = _without_max_subtraction(_skip_batch_reshapes(softmax.operands[0]))
    scores = _Scores()
    sinks = None
    if cut is not None:
        value, sinks = _split_off_sinks(value, cut)
    while (product := produced_by(value, *_MATMULS)) is None:
        op = producer(value)
        if op is None:
            raise NoMatchError("its scores are an argument")
        value, scores = _peel(op, scores)
        value = _skip_batch_reshapes(value)
    if any(mask.visible_if is not None and mask.factor > HIDDEN for mask in scores.masks):
        raise NoMatchError("masked scores get a value that still has weight")

    builder = Builder(matmul)
    masks = [_additive(builder, mask) for mask in scores.masks]
    (query, query_factor), (key, key_factor) = (_unscaled(each) for each in product.operands)
    return Attention(
        _with_batch(builder, query),
        _with_batch(builder, _transposed(builder, key)),
        _with_batch(builder, matmul.operands[1]),
        head_map=(),
        scale=scores.factor * query_factor * key_factor,
        original_kv_heads=0,
        soft_cap=scores.soft_cap,
        sinks=None if sinks is None else _for_each_head(builder, sinks),
        mask=reduce(builder.add, masks) if masks else None,
    )
