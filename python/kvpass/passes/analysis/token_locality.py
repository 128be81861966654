"""Checks that only attention and recurrent ops mix tokens. Any other op would miss the cached ones."""

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION
from kvpass.ir.axes import KNOWN_OPS, operand_axes
from kvpass.ir.cache import WRITE_CACHE
from kvpass.ir.diagnostics import unsupported
from kvpass.ir.graph import LIST, literal, name_of, ops_in, tensor_operands, users
from kvpass.ir.signature import find_argument
from kvpass.ir.tensors import DYNAMIC, carries_tokens, shape_of, type_of

# These take the token count as part of a shape, and give every token the same values.
FILLS = tuple(
    f"aten.{name}"
    for name in "ones zeros full new_ones new_zeros new_full empty_strided empty.memory_format".split()  # noqa: SIM905
)


def _is_only_a_shape(size: ir.Value) -> bool:
    lists = users(size)
    consumers = [user for each in lists if name_of(each) == LIST for user in users(each.result)]
    in_lists = all(name_of(each) == LIST for each in lists)
    return in_lists and all(name_of(each) in (*FILLS, "aten.expand") for each in consumers)


def _is_token_local(op: ir.Operation, rows: ir.Value | None) -> bool:
    name, operands = name_of(op), tensor_operands(op)
    if name in (LIST, "func.return", *FILLS) or not any(map(carries_tokens, [*operands, *op.results])):
        return True
    if name == WRITE_CACHE or (name == ATTENTION and "cache" in op.attributes):
        return True
    if name == "aten.size.int":
        return shape_of(op.operands[0])[literal(op.operands[1])] != DYNAMIC or _is_only_a_shape(op.result)
    if name == "aten.index_select" and rows is not None and op.operands[2] == rows:
        return True
    if not op.results or not all(
        carries_tokens(each) and len(type_of(each).dynamic_axes) == 1 for each in op.results
    ):
        return False
    axes = operand_axes(op, shape_of(op.results[0]).index(DYNAMIC))
    return axes is not None and all(
        type_of(operand).dynamic_axes == ([] if axis is None else [axis])
        for operand, axis in zip(operands, axes, strict=True)
    )


def _usage(op: ir.Operation) -> str:
    if name_of(op) == "aten.size.int" or not any(map(carries_tokens, tensor_operands(op))):
        return " of the token count, which a cached call does not know"
    return " across tokens, of which a cached call sees only the new" if name_of(op) in KNOWN_OPS else ""


def check_token_locality(function: ir.Operation) -> None:
    rows = find_argument(function, "rows")
    faults = [op for op in ops_in(function) if not _is_token_local(op, rows)]
    if faults:
        # Report the op that uses the token count, which is more helpful than the `size` that reads it.
        op = next((each for each in faults if name_of(each) != "aten.size.int"), faults[0])
        raise unsupported(op, f"{name_of(op)}{_usage(op)}")
