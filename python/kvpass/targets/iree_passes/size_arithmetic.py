"""Finds the integers in a function that depend only on constants, immutable globals and given values."""

from collections.abc import Iterable

from iree.compiler import ir

from kvpass.ir.graph import ops_in


def is_fixed_at_load(op: ir.Operation) -> bool:
    return op.name == "arith.constant" or (op.name == "util.global.load" and "is_immutable" in op.attributes)


def determined_by(function: ir.Operation, given: Iterable[ir.Value] = ()) -> list[ir.Value]:
    """In order: `given`, constants and immutable globals, and what the entry block computes from those."""
    known = dict.fromkeys(given)
    for op in ops_in(function):
        if len(op.results) != 1 or not isinstance(op.result.type, ir.IndexType | ir.IntegerType):
            continue
        is_arithmetic = op.name.startswith(("arith.", "util.align"))
        if is_fixed_at_load(op) or (is_arithmetic and all(each in known for each in op.operands)):
            known[op.result] = None
    return list(known)
