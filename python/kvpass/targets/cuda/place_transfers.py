"""Puts the destination of each transfer on the card that receives it, in IREE's `stream` IR.

    %b = stream.resource.alloca on(optimal<[@d0, @d1]>)    =>    %b = stream.resource.alloca on(@d1)
    stream.cmd.execute on(@d0) { copy %a to %b; flush %b }
    stream.cmd.execute on(@d1) { dispatch %b }

IREE would give it to the first of those devices. A copy reaches another card's memory, but a kernel does not.
Where IREE uses the buffer again for a transfer the other way, each receiver gets one of its own.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import block_of, nested_ops, users

_EXECUTE, _FLUSH, _FREE = "stream.cmd.execute", "stream.cmd.flush", "stream.resource.dealloca"

_Use = tuple[ir.Operation, int]  # an op, and the number of its operand


def _is_shared(op: ir.Operation) -> bool:
    return "affinity" in op.attributes and str(op.attributes["affinity"]).startswith("#hal.device.optimal")


def _uses(value: ir.Value) -> list[_Use]:
    return [(use.owner.operation, use.operand_number) for use in value.uses]


def _commands(op: ir.Operation, operand: int) -> set[str]:
    return {each.name for each in users(block_of(op).arguments[operand])} if op.name == _EXECUTE else set()


def _computing_devices(uses: list[_Use]) -> set[ir.Attribute]:
    """The devices that do more with a buffer than copy it."""
    found = set()
    for op, operand in uses:
        if _commands(op, operand) - {"stream.cmd.copy", _FLUSH}:
            found.add(op.attributes["affinity"])
        for result in op.results:  # a subview, or the same after a wait
            found |= _computing_devices(_uses(result)) if result.type == op.operands[operand].type else set()
    return found


def _uses_by_receiver(
    allocation: ir.Operation, order: dict[ir.Operation, int]
) -> dict[ir.Attribute, list[_Use]]:
    transfers: list[list[_Use]] = [[]]
    for op, operand in sorted(_uses(allocation.results[0]), key=lambda use: order[use[0]]):
        if _FLUSH in _commands(op, operand):
            transfers.append([])
        if op.name != _FREE:
            transfers[-1].append((op, operand))
    found: dict[ir.Attribute, list[_Use]] = {}
    for uses in transfers:
        for number, device in enumerate(_computing_devices(uses)):
            if number:
                raise RefusalError(allocation, "kernels on two cards would share a buffer; use --distributed")
            found.setdefault(device, []).extend(uses)
    return found


def _clone_on(op: ir.Operation, device: ir.Attribute) -> ir.Operation:
    """Clones the op onto that device. Whatever waited for the op then waits for both."""
    copy = op.clone(ir.InsertionPoint(op)).operation
    copy.attributes["affinity"] = device
    point, done = ir.InsertionPoint.after(op), op.results[-1]
    both = ir.Operation.create(
        "stream.timepoint.join", [done.type], [done, copy.results[-1]], ip=point, loc=op.location
    )
    done.replace_all_uses_except(both.result, both.operation)
    return copy


def _place(allocation: ir.Operation, receivers: dict[ir.Attribute, list[_Use]]) -> None:
    releases = [op for op in users(allocation.results[0]) if op.name == _FREE]
    first, *others = receivers
    for op in (allocation, *releases):
        op.attributes["affinity"] = first
    for device in others:
        buffer = _clone_on(allocation, device).results[0]
        for op, operand in [*receivers[device], *((_clone_on(each, device), 0) for each in releases)]:
            op.operands[operand] = buffer


@dataclass(frozen=True)
class PlaceTransfers:
    name: ClassVar[str] = "place-transfers"

    def run(self, module: ir.Operation) -> None:
        allocations = nested_ops(module, "stream.resource.alloca")
        shared = [op for op in allocations if _is_shared(op)]
        if not shared:
            return
        order: dict[ir.Operation, int] = {}

        def number(op: ir.Operation) -> ir.WalkResult:
            order[op] = len(order)
            return ir.WalkResult.SKIP if op.name in (_EXECUTE, "stream.executable") else ir.WalkResult.ADVANCE

        module.walk(number, ir.WalkOrder.PRE_ORDER)
        # Decided before any change, because an op's hash changes with its operands.
        for allocation, receivers in [(op, _uses_by_receiver(op, order)) for op in shared]:
            if receivers:
                _place(allocation, receivers)
