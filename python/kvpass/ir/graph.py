"""Reads the dataflow graph of a function's single block.

An operation's hash changes with its operands and attributes: do not change one that a set or dict holds.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from iree.compiler import ir

from kvpass.ir.tensors import is_tensor


class _Unknown:
    def __repr__(self) -> str:
        return "UNKNOWN"


UNKNOWN = _Unknown()
LIST = "prim.ListConstruct"


def name_of(op: ir.Operation) -> str:
    """`aten.linear` for torch's ops and `kvpass.attention` for ours; other dialects keep their prefix."""
    name = op.name
    if name == "torch.operator":
        name = op.attributes["name"].value
    return name.removeprefix("torch.")


def producer(value: ir.Value) -> ir.Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def produced_by(value: ir.Value, *names: str) -> ir.Operation | None:
    op = producer(value)
    return op if op is not None and name_of(op) in names else None


def users(value: ir.Value) -> list[ir.Operation]:
    return list(dict.fromkeys(use.owner.operation for use in value.uses))


def literal(value: ir.Value) -> Any:
    """A constant scalar, None or list as its Python value; UNKNOWN for anything else."""
    op = producer(value)
    name = "" if op is None else name_of(op)
    if name == "constant.none":
        return None
    if op is not None and name.startswith("constant."):
        return op.attributes["value"].value
    if op is not None and name == LIST:
        return [literal(item) for item in op.operands]
    return UNKNOWN


def items_of(value: ir.Value) -> list[ir.Value]:
    """A list's elements, or the value itself."""
    op = produced_by(value, LIST)
    return [value] if op is None else list(op.operands)


def tensor_operands(op: ir.Operation) -> list[ir.Value]:
    return [item for operand in op.operands for item in items_of(operand) if is_tensor(item)]


def functions(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in ops_in(module) if op.name == "func.func" and len(op.regions[0].blocks) == 1]


def block_of(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def ops_in(parent: ir.Operation, *names: str) -> list[ir.Operation]:
    """A snapshot of a function's or module's operations, in order; all of them if no name is given."""
    ops = [op.operation for op in block_of(parent).operations]
    return [op for op in ops if name_of(op) in names] if names else ops


def nested_ops(parent: ir.Operation, name: str) -> list[ir.Operation]:
    """A snapshot of the operations of that name, in any block and at any depth."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == name:
            found.append(op)
        return ir.WalkResult.ADVANCE

    parent.walk(visit)
    return found


def terminator(function: ir.Operation) -> ir.Operation:
    return block_of(function).operations[-1].operation


def module_of(op: ir.Operation) -> ir.Operation:
    while op.name != "builtin.module":
        op = op.parent.operation
    return op


def ancestors(
    values: Iterable[ir.Value], stop: Callable[[ir.Operation], bool] = lambda op: False
) -> Iterator[ir.Operation]:
    """The operations that values depend on, operands first. What feeds an op that `stop`s is left out."""
    seen: set[ir.Operation] = set()
    pending = [(producer(value), False) for value in values]
    while pending:
        op, finished = pending.pop()
        if finished:
            yield op
        elif op is not None and op not in seen:
            seen.add(op)
            pending.append((op, True))
            if not stop(op):
                pending.extend((producer(operand), False) for operand in op.operands)


def replace_op(op: ir.Operation, *values: ir.Value) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def erase_if_dead(op: ir.Operation) -> bool:
    """Ops on value tensors have no effects, but the torch dialect does not tell MLIR's own DCE so."""
    is_pure = op.name.startswith(("torch.", "torch_c.")) and len(op.results) > 0
    is_dead = is_pure and not any(True for result in op.results for _ in result.uses)
    if is_dead:
        op.erase()
    return is_dead


def erase_dead_ops(function: ir.Operation) -> None:
    for op in reversed(ops_in(function)):
        erase_if_dead(op)
