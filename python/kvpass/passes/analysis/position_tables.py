"""Checks that a model's tables of learned positions are long enough for a context."""

from iree.compiler import ir

from kvpass.ir.diagnostics import RefusalError, TooLongError
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import literal, name_of, ops_in
from kvpass.ir.signature import find_argument
from kvpass.ir.tensors import carries_tokens, shape_of
from kvpass.passes.analysis.lengths import known_at


def check_position_tables(function: ir.Operation, context: int) -> None:
    """Generated code has no bounds checks, and would read past a table's end."""
    positions = find_argument(function, "positions")
    for op in ops_in(function, "aten.embedding", "aten.index_select") if positions is not None else ():
        is_embedding = name_of(op) == "aten.embedding"
        ids, axis = (op.operands[1], 0) if is_embedding else (op.operands[2], literal(op.operands[1]))
        if not carries_tokens(ids) or carries_tokens(op.operands[0]):
            continue
        try:
            last_row = int(evaluate(ids, known_at(function, context)).max())
        except RefusalError:
            continue  # it looks up something other than positions
        if (excess := last_row + 1 - shape_of(op.operands[0])[axis]) > 0:
            limit = context - excess
            raise TooLongError(op, f"the model has learned only {limit} positions", limit)
