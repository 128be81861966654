"""Rewrites ops that only seem to mix tokens or to use their count, so that the locality check passes.

%a, %b = tensor_split %x, [%tokens]            %a is %x
%x * <a padding mask of ones>                  %x
norm (view %x as [tokens * heads, width])      view (norm (%x as [tokens, heads, width]))
"""

from math import prod

from iree.compiler import ir

from kvpass.ir.axes import POINTWISE
from kvpass.ir.builder import Builder
from kvpass.ir.graph import items_of, literal, name_of, produced_by, tensor_operands
from kvpass.ir.index_maps import MOVES, keeps_tokens_apart, per_token
from kvpass.ir.tensors import DYNAMIC, carries_tokens, is_tensor, shape_of, type_of
from kvpass.passes.patterns import Pattern, Replacement, for_each

_ALONG_LAST_AXIS = "mean.dim sum.dim_IntList"


def _is_size_of(size: ir.Value, tensor: ir.Value, axis: int) -> bool:
    """Before any view has folded another axis into the tokens', all dynamic sizes are the same."""
    op = produced_by(size, "aten.size.int")
    if op is None or not is_tensor(op.operands[0]) or not isinstance(own := literal(op.operands[1]), int):
        return False
    is_batched = all(shape_of(each)[0] == 1 for each in (op.operands[0], tensor))
    return is_batched and shape_of(op.operands[0])[own] == shape_of(tensor)[axis] == DYNAMIC


def _split_at_end(op: ir.Operation) -> Replacement:
    split = produced_by(op.operands[0], "aten.tensor_split.indices")
    if split is None or len(op.results) != 2 or any(True for _ in op.results[1].uses):
        return None
    whole, (cut,), axis = split.operands[0], items_of(split.operands[1]), literal(split.operands[2])
    is_whole = isinstance(axis, int) and _is_size_of(cut, whole, axis) and op.results[0].type == whole.type
    return [whole, whole] if is_whole else None


def _cat_of_one(op: ir.Operation) -> Replacement:
    pieces = items_of(op.operands[0])
    return pieces if len(pieces) == 1 and pieces[0].type == op.result.type else None


def _is_ones(value: ir.Value) -> bool:
    while op := produced_by(value, *MOVES, "aten.to.dtype"):
        value = op.operands[0]
    return produced_by(value, "aten.ones", "aten.new_ones", "aten.ones_like") is not None


def _times_ones(op: ir.Operation) -> Replacement:
    value, mask = op.operands
    return [value] if value.type == op.result.type and _is_ones(mask) else None


def _folded_source(value: ir.Value) -> tuple[ir.Value, int] | None:
    """For a view of shape [tokens * count, ...], its source and that count."""
    view = produced_by(value, "aten.view")
    if view is None or type_of(value).dynamic_axes != [0] or len(type_of(view.operands[0]).dynamic_axes) != 1:
        return None
    before = shape_of(view.operands[0])
    count, rest = divmod(prod(per_token(before)), prod(shape_of(value)[1:]))
    is_folded = count > 1 and not rest and keeps_tokens_apart(before, (DYNAMIC, count, *shape_of(value)[1:]))
    return (view.operands[0], count) if is_folded else None


def _unfolded(op: ir.Operation) -> Replacement:
    result, builder = type_of(op.result), Builder(op)
    folded = {each: _folded_source(each) for each in tensor_operands(op) if carries_tokens(each)}
    counts = {found and found[1] for found in folded.values()}
    if len(counts) != 1 or not (count := counts.pop()) or result.dynamic_axes != [0]:
        return None
    if any(
        type_of(each).rank - (each in folded) != result.rank - 1 and type_of(each).rank
        for each in tensor_operands(op)
    ):
        return None
    if name_of(op) not in POINTWISE and (literal(op.operands[1]) != [-1] or result.rank < 2):
        return None
    operands = [
        builder.view(found[0], (DYNAMIC, count, *shape_of(each)[1:])) if (found := folded.get(each)) else each
        for each in op.operands
    ]
    unfolded = result.with_shape((DYNAMIC, count, *result.shape[1:]))
    return [builder.view(builder.create(op.name, [unfolded.as_torch()], operands).result, result.shape)]


PATTERNS: dict[str, Pattern] = {
    **dict.fromkeys((name for name in POINTWISE if name.startswith("aten.")), _unfolded),
    **for_each(_ALONG_LAST_AXIS, _unfolded),
    "aten.mul.Tensor": lambda op: _times_ones(op) or _unfolded(op),
    "aten.cat": _cat_of_one,
    "prim.ListUnpack": _split_at_end,
}
