"""Leaves one spelling of each operation, so that later passes match few.

%1 = aten.contiguous %0                      %2 = aten.permute %0, [0, 2, 1, 3]
%2 = aten.transpose.int %1, 1, 2       =>    %3 = aten.view %2, [1, -1, 96]
%3 = aten.reshape %2, [1, %tokens, 96]
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import (
    UNKNOWN,
    erase_dead_ops,
    functions,
    items_of,
    literal,
    name_of,
    ops_in,
    produced_by,
    replace_op,
)
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DTYPE_CODES, DYNAMIC, is_tensor, shape_of, type_of

# What stands for an op's results, or None to keep the op.
Replacement = list[ir.Value] | None

_ANNOTATIONS = (
    "aten._assert_tensor_metadata",
    "aten._assert_scalar",
    "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size",
    "bind_symbolic_shape",
)
_END_OF_ANY_AXIS = 2**62


def _copy(op: ir.Operation) -> Replacement:
    return [op.operands[0]] if op.operands[0].type == op.result.type else None


def _dropout(op: ir.Operation) -> Replacement:
    return _copy(op) if literal(op.operands[2]) is False else None


def _times_one(op: ir.Operation) -> Replacement:
    return _copy(op) if literal(op.operands[1]) == 1 else None


def _conversion(op: ir.Operation) -> Replacement:
    dtype = type_of(op.result).dtype
    if name_of(op) == "aten.to.dtype" or dtype not in DTYPE_CODES:
        return _copy(op)
    return [Builder(op).convert(op.operands[0], dtype)]


def _slice(op: ir.Operation) -> Replacement:
    axis, start, end, step = (literal(operand) for operand in op.operands[1:])
    if UNKNOWN in (axis, start, end, step):
        return None
    to_the_end = end is None or end >= _END_OF_ANY_AXIS
    is_whole = shape_of(op.result)[axis] != DYNAMIC or (not start and to_the_end and step == 1)
    return _copy(op) if is_whole else None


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


def _bitwise(op: ir.Operation) -> Replacement:
    name = name_of(op).replace("aten.__", "bitwise_").replace("__", "")
    return [Builder(op).aten(name, type_of(op.result), *op.operands)]


def _cat(op: ir.Operation) -> Replacement:
    pieces, axis = items_of(op.operands[0]), literal(op.operands[1])
    filled = [piece for piece in pieces if is_tensor(piece) and 0 not in shape_of(piece)]
    is_plain = axis is not UNKNOWN and all(map(is_tensor, pieces)) and shape_of(op.result)[axis] != DYNAMIC
    return [Builder(op).cat(filled, axis)] if is_plain and 0 < len(filled) < len(pieces) else None


def _unpacked_split(op: ir.Operation) -> Replacement:
    split = produced_by(
        op.operands[0], "aten.split.Tensor", "aten.split.sizes", "aten.split_with_sizes", "aten.chunk"
    )
    axis: Any = UNKNOWN if split is None else literal(split.operands[2])
    if split is None or axis is UNKNOWN or shape_of(split.operands[0])[axis] == DYNAMIC:
        return None
    pieces, start = [], 0
    for result in op.results:
        pieces.append(Builder(op).slice(split.operands[0], axis, start, start + shape_of(result)[axis]))
        start += shape_of(result)[axis]
    return pieces


def _as_linear(op: ir.Operation, left: ir.Value, right: ir.Value, bias: ir.Value | None) -> Replacement:
    if type_of(right).rank != 2 or not is_constant(right):
        return None
    return [Builder(op).linear(left, Builder(op).permute(right, [1, 0]), bias)]


def _matmul(op: ir.Operation) -> Replacement:
    return _as_linear(op, op.operands[0], op.operands[1], None)


def _addmm(op: ir.Operation) -> Replacement:
    bias, left, right, beta, alpha = op.operands
    is_plain = literal(beta) == literal(alpha) == 1 and shape_of(bias) == shape_of(op.result)[1:]
    return _as_linear(op, left, right, bias) if is_plain else None


def _for_each(names: str, pattern: Callable[[ir.Operation], Replacement]) -> dict[str, Callable]:
    return {f"aten.{name}": pattern for name in names.split()}


_PATTERNS = {
    **_for_each("alias clone contiguous detach expand expand_as lift_fresh_copy", _copy),
    **_for_each("to.device to.dtype to.dtype_layout to.other _to_copy type_as", _conversion),
    **_for_each("view reshape _unsafe_view view_as flatten.using_ints unflatten.int squeeze.dims", _view),
    **_for_each("transpose.int t mT", _transpose),
    **_for_each("mul.Scalar div.Scalar", _times_one),
    **_for_each("matmul mm", _matmul),
    **_for_each("__and__.Tensor __or__.Tensor", _bitwise),
    "aten.addmm": _addmm,
    "aten.cat": _cat,
    "aten.dropout": _dropout,
    "aten.permute": _permute,
    "aten.slice.Tensor": _slice,
    "prims.convert_element_type": _conversion,
    "prim.ListUnpack": _unpacked_split,
}


@dataclass(frozen=True)
class Simplify:
    name: ClassVar[str] = "simplify"

    def run(self, module: ir.Operation) -> None:
        for function in functions(module):
            for op in ops_in(function):
                name = name_of(op)
                if name in _ANNOTATIONS:
                    op.erase()
                elif name in _PATTERNS and _is_ranked(op) and (values := _PATTERNS[name](op)):
                    replace_op(op, *values)
            erase_dead_ops(function)


def _is_ranked(op: ir.Operation) -> bool:
    tensors = [value for value in [*op.operands, *op.results] if str(value.type).startswith("!torch.vtensor")]
    return all(map(is_tensor, tensors)) and all(map(is_tensor, op.results))
