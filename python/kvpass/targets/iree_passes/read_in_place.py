"""Has devices that share one memory read each other's results without copies, in IREE's `flow` IR.

    %p = flow.dispatch @linear ...   on d0          %p = flow.dispatch @linear ...   on d0
    %p1 = flow.tensor.transfer %p to d1             %ready = flow.tensor.barrier %p on d0
    %p2 = flow.tensor.transfer %p to d2       =>
    flow.dispatch @sum(%p1, ...)                    flow.dispatch @sum(%ready, ...)  on d1
    flow.dispatch @sum(%p2, ...)                    flow.dispatch @sum(%ready, ...)  on d2

A reduction among D devices otherwise has D * (D - 1) copies, each with a buffer to allocate and to compile.
IREE adds no transfer after a barrier, and ends the submission there, as it did at the copies.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import ops_in, replace_op, users
from kvpass.ir.symbols import symbol_name

_DISPATCH, _RESHAPE = "flow.dispatch", "flow.tensor.reshape"
_TRANSFER, _BARRIER = "flow.tensor.transfer", "flow.tensor.barrier"
_AFFINITY, _SEGMENTS = "stream.affinity", "operandSegmentSizes"

Devices = dict[ir.Value, ir.Attribute]


def _devices_of(ops: list[ir.Operation], of_globals: dict[str, ir.Attribute]) -> Devices:
    """Where each tensor is, if an op says so or all the tensors that it is made from are in one place."""
    found: Devices = {}
    for op in ops:
        if op.name in (_TRANSFER, _BARRIER):
            places = {op.attributes["target"]}
        elif _AFFINITY in op.attributes:
            places = {op.attributes[_AFFINITY]}
        elif op.name == "util.global.load":
            places = {of_globals.get(op.attributes["global"].value)}
        else:
            places = {found.get(each) for each in op.operands if isinstance(each.type, ir.RankedTensorType)}
        if len(places) == 1 and None not in places:
            found |= dict.fromkeys(op.results, places.pop())
    return found


def _operand_groups(dispatch: ir.Operation) -> list[list[ir.Value]]:
    """The workload, the arguments, their dynamic sizes, and those of the results."""
    operands = iter(dispatch.operands)
    return [[next(operands) for _ in range(count)] for count in dispatch.attributes[_SEGMENTS]]


def _dynamic_axes(value: ir.Value) -> int:
    return sum(size < 0 for size in value.type.shape) if isinstance(value.type, ir.RankedTensorType) else 0


def _is_only_read(value: ir.Value, passed: tuple[str, ...]) -> bool:
    """Whether only dispatches read it, directly or through the `passed` ops. A tied operand is written."""

    def reads(op: ir.Operation) -> bool:
        if op.name != _DISPATCH:
            return op.name in passed and _is_only_read(op.result, (_RESHAPE,))
        tied = (
            [each.value for each in op.attributes["tied_operands"]]
            if "tied_operands" in op.attributes
            else []
        )
        return all(at < 0 or _operand_groups(op)[1][at] != value for at in tied)

    return all(map(reads, users(value)))


def _views_of(op: ir.Operation) -> list[ir.Value]:
    """Its result and the reshapes of that, each after its operand."""
    return [
        op.result,
        *(view for user in users(op.result) if user.name == _RESHAPE for view in _views_of(user)),
    ]


def _add_barrier(source: ir.Value, first_use: ir.Operation, device: ir.Attribute) -> ir.Operation:
    """Every other use of a dispatch's result then follows the barrier."""
    dispatch = source.owner.operation
    earlier = sum(_dynamic_axes(each) for each in list(dispatch.results)[: source.result_number])
    sizes = _operand_groups(dispatch)[3][earlier : earlier + _dynamic_axes(source)]
    barrier = Builder(first_use).create(_BARRIER, [source.type], [source, *sizes], {"target": device})
    source.replace_all_uses_except(barrier.result, barrier)
    return barrier


def _read_from(dispatch: ir.Operation, barriers: dict[ir.Value, ir.Operation], devices: Devices) -> None:
    """Has the dispatch take the barriers' results. It is bound raw bytes, so it needs no reshape."""
    workload, old_arguments, old_sizes, result_sizes = _operand_groups(dispatch)
    attributes = {name: dispatch.attributes[name] for name in dispatch.attributes}
    arguments, sizes, remaining = [], [], iter(old_sizes)
    for argument in old_arguments:
        own = [next(remaining) for _ in range(_dynamic_axes(argument))]
        if argument in barriers:
            attributes.setdefault(_AFFINITY, devices[argument])
            argument, own = barriers[argument].result, list(barriers[argument].operands)[1:]
        arguments.append(argument)
        sizes += own
    groups = [workload, arguments, sizes, result_sizes]
    attributes[_SEGMENTS] = ir.DenseI32ArrayAttr.get([len(group) for group in groups])
    operands, types = [each for group in groups for each in group], [each.type for each in dispatch.results]
    new = Builder(dispatch).create(_DISPATCH, types, operands, attributes)
    replace_op(dispatch, *new.results)


def _share(function: ir.Operation, of_globals: dict[str, ir.Attribute]) -> None:
    ops = ops_in(function)
    devices, order = _devices_of(ops, of_globals), {op: at for at, op in enumerate(ops)}
    # All is decided before any change, because an op's hash changes with its operands.
    shared = []
    for source in (each for op in ops if op.name == _DISPATCH for each in op.results if each in devices):
        views = [view for each in users(source) if each.name == _TRANSFER for view in _views_of(each)]
        is_in_block = all(user in order for each in (source, *views) for user in users(each))
        if views and is_in_block and _is_only_read(source, (_RESHAPE, _TRANSFER)):
            shared.append((source, min(users(source), key=order.__getitem__), views))
    barriers: dict[ir.Value, ir.Operation] = {}
    for source, first_use, views in shared:
        barriers |= dict.fromkeys(views, _add_barrier(source, first_use, devices[source]))
    for dispatch in ops_in(function, _DISPATCH):
        if any(each in barriers for each in dispatch.operands):
            _read_from(dispatch, barriers, devices)
    for view in reversed(barriers):
        view.owner.erase()


@dataclass(frozen=True)
class ReadInPlace:
    name: ClassVar[str] = "read-in-place"

    def run(self, module: ir.Operation) -> None:
        placed = [op for op in ops_in(module, "util.global") if _AFFINITY in op.attributes]
        of_globals = {str(symbol_name(op)): op.attributes[_AFFINITY] for op in placed}
        for function in ops_in(module, "util.func"):
            if len(function.regions[0].blocks) == 1:
                _share(function, of_globals)
