"""Along which axes an op treats each index on its own.

This one table says both where a selection of heads may pass, and whether tokens mix outside attention.
"""

from collections.abc import Callable

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION
from kvpass.ir.devices import ALL_REDUCE, LOOKUP, SEND
from kvpass.ir.experts import EXPERT_LINEAR
from kvpass.ir.graph import UNKNOWN, literal, name_of, tensor_operands
from kvpass.ir.index_maps import VIEWS, keeps_tokens_apart
from kvpass.ir.recurrent import RECURRENT
from kvpass.ir.tensors import DYNAMIC, carries_tokens, shape_of, type_of

# One entry per tensor operand: its axis that runs along the result's, or None if it has no such axis.
Axes = list[int | None]

POINTWISE = frozenset(
    f"aten.{name}"
    for name in """
    abs add.Scalar add.Tensor bitwise_and.Tensor bitwise_not bitwise_or.Tensor clamp clamp_max clamp_min cos
    div.Scalar div.Scalar_mode div.Tensor div.Tensor_mode elu eq.Scalar eq.Tensor erf exp expm1 floor
    full_like ge.Scalar ge.Tensor gelu gt.Scalar gt.Tensor hardtanh le.Scalar le.Tensor leaky_relu log log1p
    logical_and logical_not logical_or lt.Scalar lt.Tensor masked_fill.Scalar masked_fill.Tensor maximum
    max.other min.other minimum mish mul.Scalar mul.Tensor ne.Scalar ne.Tensor neg ones_like pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal relu remainder.Scalar rsqrt rsub.Scalar sigmoid silu sin
    softplus sqrt square sub.Scalar sub.Tensor tanh to.dtype where.ScalarOther where.ScalarSelf where.self
    zeros_like acos asin atan bitwise_xor.Tensor ceil clamp.Tensor clamp_max.Tensor clamp_min.Tensor cosh exp2
    fmod.Scalar isinf isnan log2 log10 logical_xor remainder.Tensor round sign sinh tan trunc where.Scalar
    """.split()  # noqa: SIM905
) | {ALL_REDUCE}


def _rank(op: ir.Operation) -> int:
    return type_of(op.results[0]).rank


def _broadcast(op: ir.Operation, axis: int) -> Axes:
    size = shape_of(op.results[0])[axis]
    axes: Axes = []
    for operand in tensor_operands(op):
        own = axis - _rank(op) + type_of(operand).rank
        axes.append(own if own >= 0 and shape_of(operand)[own] == size else None)
    return axes


def _first_only(op: ir.Operation, axis: int) -> Axes:
    return [axis] + [None] * (len(tensor_operands(op)) - 1)


def _worked_axes(op: ir.Operation, position: int) -> set[int]:
    """The axes of the first tensor operand that a `dim` operand names."""
    rank, dims = type_of(tensor_operands(op)[0]).rank, literal(op.operands[position])
    dims = [dims] if isinstance(dims, int) else dims
    if not isinstance(dims, list) or not dims or UNKNOWN in dims:
        return set(range(rank))
    return {dim % rank for dim in dims}


def _along(position: int) -> Callable[[ir.Operation, int], Axes | None]:
    """For ops that work along, and perhaps remove, the axes in one operand."""

    def rule(op: ir.Operation, axis: int) -> Axes | None:
        operands, worked = tensor_operands(op), _worked_axes(op, position)
        rank = type_of(operands[0]).rank
        if _rank(op) < rank:
            axis = [each for each in range(rank) if each not in worked][axis]
        return None if axis in worked else [axis if type_of(each).rank == rank else None for each in operands]

    return rule


def _index_select(op: ir.Operation, axis: int) -> Axes:
    return [None, 0] if axis in _worked_axes(op, 1) else [axis, None]


def _trailing(count: Callable[[ir.Operation], int]) -> Callable[[ir.Operation, int], Axes | None]:
    """For ops that work on the last few axes of their first operand."""
    return lambda op, axis: _first_only(op, axis) if axis < _rank(op) - count(op) else None


def _view(op: ir.Operation, axis: int) -> Axes | None:
    before, after = shape_of(op.operands[0]), shape_of(op.result)
    if after[axis] == DYNAMIC and DYNAMIC in before and keeps_tokens_apart(before, after):
        return [before.index(DYNAMIC)]
    return None


def _matmul(op: ir.Operation, axis: int) -> Axes | None:
    left, right = (type_of(operand) for operand in op.operands)
    if min(left.rank, right.rank) < 2 or left.shape[-1] == DYNAMIC:
        return None
    if axis < _rank(op) - 2:
        return _broadcast(op, axis)
    if axis == _rank(op) - 2:
        return [left.rank - 2, None]
    return [None, right.rank - 1]


def _lookup(op: ir.Operation, axis: int) -> Axes | None:
    return [None, axis] if axis < _rank(op) - 1 else None


def _attention(op: ir.Operation, axis: int) -> Axes | None:
    """Attention mixes tokens, but counts as local, as its cache supplies the earlier ones."""
    return (
        [2, 2, 2, *(0 if carries_tokens(each) else None for each in op.operands[3:])] if axis == 2 else None
    )


def _recurrent(op: ir.Operation, axis: int) -> Axes | None:
    """A recurrent op counts as local too, as its state stands for the earlier tokens."""
    return (
        [next(iter(type_of(each).dynamic_axes), None) for each in tensor_operands(op)] if axis == 1 else None
    )


# Each has its axes as its second operand.
_ALONG_AXES = """
    all.dim amax amin any.dim mean.dim prod.dim_int std.correction std.dim sum.dim_IntList var.correction
    var.dim var_mean.correction cat cumsum flip select.int slice.Tensor softmax.int _softmax _safe_softmax
    _log_softmax
    """.split()  # noqa: SIM905
_RULES: dict[str, Callable[[ir.Operation, int], Axes | None]] = {
    **dict.fromkeys(POINTWISE, _broadcast),
    **dict.fromkeys(VIEWS, _view),
    **{f"aten.{name}": _along(1) for name in _ALONG_AXES},
    "aten.linalg_vector_norm": _along(2),
    "aten.expand": _broadcast,
    "aten.permute": lambda op, axis: [literal(op.operands[1])[axis] % _rank(op)],
    "aten.index_select": _index_select,
    "aten.linear": _trailing(lambda op: 1),
    "aten.layer_norm": _trailing(lambda op: len(literal(op.operands[1]))),
    "aten.rms_norm": _trailing(lambda op: len(literal(op.operands[1]))),
    "aten.matmul": _matmul,
    "aten.mm": _matmul,
    "aten.bmm": _matmul,
    "aten.embedding": _lookup,
    LOOKUP: _lookup,
    SEND: _broadcast,
    EXPERT_LINEAR: lambda op, axis: [0, *[None] * (len(tensor_operands(op)) - 2), 0] if axis == 0 else None,
    ATTENTION: _attention,
    **dict.fromkeys(RECURRENT, _recurrent),
}
KNOWN_OPS = frozenset(_RULES)


def operand_axes(op: ir.Operation, axis: int) -> Axes | None:
    """None if index i of the result's `axis` depends on more than index i of the operands, or may."""
    rule = _RULES.get(name_of(op))
    return None if rule is None else rule(op, axis)
