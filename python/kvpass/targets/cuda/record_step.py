"""Adds entry points that run a decode step as one CUDA graph, in IREE's `hal` IR.

    @step(%tokens, ...)                                     @record_step(%lists, %which, %result)
      %out = hal.device.queue.alloca                          copy %lists to %in
      queue.execute.indirect %embed bindings(%tokens)   +     %embed's commands, on %in
      queue.execute.indirect %decode bindings(.., %out)       %decode's commands, on %in and %out
      return views of %out                                    copy one result from %out to %result
                                                            @launch_step(%commands)

IREE makes a graph only of a command buffer whose buffers are all bound as it is recorded. So this one has
its own for the arguments and results. A step that does more than replay commands on one device is left alone.
"""

import logging
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import block_of, nested_ops, ops_in, produced_by, terminator
from kvpass.ir.symbols import append_symbols, find_function, render, symbol_name

log = logging.getLogger(__name__)

_EXECUTE, _ALLOCATE = "hal.device.queue.execute.indirect", "hal.device.queue.alloca"
_COMMAND, _BARRIER = "hal.command_buffer.", "hal.command_buffer.execution_barrier"
_GRAPH_NODES = tuple(_COMMAND + each for each in ("dispatch", "copy_buffer", "fill_buffer", "update_buffer"))
_FRAME = (_COMMAND + "create", _COMMAND + "finalize")
_WITHOUT_WORK = (
    *("arith.constant", "util.null", "util.global.load", "util.status.check_ok", "util.return", "hal.fence."),
    *("hal.buffer_view.", "hal.buffer.assert", "hal.device.allocator"),
    *("hal.memory_type", "hal.buffer_usage", "hal.element_type", "hal.encoding_type"),
)
_LIST_STRIDE = 64  # in bytes: the alignment that kernels may assume of a binding
_MAX_CONCURRENT = 32  # IREE's limit for a graph's nodes between two barriers


class _BufferRange(NamedTuple):
    buffer: str  # by its name in the template
    offset: int
    length: int


class _NotReplayedError(Exception):
    pass


def _expect(value: ir.Value, name: str) -> ir.Operation:
    if (op := produced_by(value, name)) is None:
        raise _NotReplayedError
    return op


def _constant(value: ir.Value) -> int:
    return int(_expect(value, "arith.constant").attributes["value"].value)


class _Step:
    """What the function does, if that is the same at every call."""

    def __init__(self, module: ir.Operation, function: ir.Operation) -> None:
        ops = ops_in(function)
        self.symbols = {symbol_name(op): op for op in ops_in(module)}
        self.arguments = list(block_of(function).arguments)
        self.allocations = [op.result for op in ops if op.name == _ALLOCATE]
        self.sizes = [_constant(each.owner.operands[-1]) for each in self.allocations]
        self._stored = {
            op.attributes["global"].value: op.operands[0] for op in nested_ops(module, "util.global.store")
        }
        loads = [op for op in ops if op.name == "util.global.load"]
        names = {op.attributes["global"].value: str(op.result.type) for op in loads}
        self.fences = [name for name, kind in names.items() if kind == "!hal.fence"]
        devices = [name for name, kind in names.items() if kind == "!hal.device"]
        if len(function.regions[0].blocks) > 1 or len(devices) != 1 or not all(map(self._is_known, ops)):
            raise _NotReplayedError
        (self.device,) = devices
        self.submissions = [self._submission(op) for op in ops if op.name == _EXECUTE]
        views = [_expect(each, "hal.buffer_view.create") for each in terminator(function).operands]
        self.results = [self._range_of(*list(each.operands)[:3]) for each in views]

    @staticmethod
    def _is_known(op: ir.Operation) -> bool:
        if op.name == "util.global.store":  # a graph's launch blocks, so the stored fence can be dropped
            return str(op.operands[0].type) == "!hal.fence"
        return op.name in (_EXECUTE, _ALLOCATE) or op.name.startswith(_WITHOUT_WORK)

    def _submission(self, execute: ir.Operation) -> tuple[ir.Operation, list[_BufferRange]]:
        """The function that records its commands, and what their slots are bound to."""
        commands, *table = list(execute.operands)[4:]
        stored = self._stored[_expect(commands, "util.global.load").attributes["global"].value]
        call = _expect(stored, "util.call")
        recorder, slots = self.symbols[call.attributes["callee"].value], len(table) // 3
        kinds = {op.name for op in ops_in(recorder) if op.name.startswith(_COMMAND)}
        if call.operands or len(recorder.regions[0].blocks) > 1 or kinds - {*_GRAPH_NODES, *_FRAME, _BARRIER}:
            raise _NotReplayedError
        return recorder, [self._range_of(*table[slot::slots]) for slot in range(slots)]

    def _range_of(self, buffer: ir.Value, offset: ir.Value, length: ir.Value) -> _BufferRange:
        if buffer in self.allocations:
            return _BufferRange(f"out_{self.allocations.index(buffer)}", _constant(offset), _constant(length))
        number = self.arguments.index(_expect(buffer, "hal.buffer_view.buffer").operands[0])
        return _BufferRange("in", number * _LIST_STRIDE + _constant(offset), _constant(length))


def _entry_points_text(step: _Step) -> str:
    buffers = {"in": len(step.arguments) * _LIST_STRIDE}
    buffers |= {f"out_{number}": size for number, size in enumerate(step.sizes)}
    submissions = [
        {f"slot_{number}_{slot}": each for slot, each in enumerate(ranges)}
        for number, (_, ranges) in enumerate(step.submissions)
    ]
    values = {"step": step, "stride": _LIST_STRIDE, "buffers": buffers, "submissions": submissions}
    return render(__package__, "step_graph.mlir.j2", **values)


def _buffer_operands(command: ir.Operation) -> range | tuple[int, ...]:
    """The positions of the operands that are buffers, or slots of a binding table."""
    if command.name == _COMMAND + "dispatch":
        count = list(command.attributes["operandSegmentSizes"])[-1]
        return range(len(command.operands) - 3 * count, len(command.operands) - 2 * count)
    return {"copy_buffer": (1, 3), "fill_buffer": (1,), "update_buffer": (4,)}[
        command.name.removeprefix(_COMMAND)
    ]


def _copy_commands(recorder: ir.Operation, function: ir.Operation) -> None:
    """Clones the commands into a function that takes the command buffer, and then each slot's buffer."""
    commands, *slots = block_of(function).arguments
    builder, barrier = Builder(terminator(function)), ops_in(recorder, _BARRIER)[0]
    copies = {ops_in(recorder, _FRAME[0])[0].result: commands}

    def copy(op: ir.Operation) -> ir.Operation:
        new = op.clone(builder.point).operation
        for number, operand in enumerate(op.operands):
            new.operands[number] = copies[operand]
        copies.update(zip(op.results, new.results, strict=True))
        return new

    concurrent = 0
    for op in ops_in(recorder)[:-1]:
        if op.name in _GRAPH_NODES:
            new = copy(op)
            for number in _buffer_operands(op):
                if isinstance(op.operands[number].type, ir.IndexType):
                    new.operands[number] = slots[_constant(op.operands[number])]
            concurrent += 1
        elif op.name not in (*_FRAME, _BARRIER):
            copy(op)
        # Never two in a row: in a graph, the second would depend on nothing.
        if concurrent == _MAX_CONCURRENT or (concurrent and op.name in (_BARRIER, _FRAME[1])):
            copy(barrier)
            concurrent = 0


@dataclass(frozen=True)
class RecordStep:
    name: ClassVar[str] = "record-step"
    function: str = "step"

    def run(self, module: ir.Operation) -> None:
        try:
            step = _Step(module, find_function(module, self.function))
        except _NotReplayedError:
            log.info("%s: a step does more than replay commands, so it will not be one graph", self.name)
            return
        if "record_step" in step.symbols:
            return
        append_symbols(module, _entry_points_text(step))
        for number, (recorder, _) in enumerate(step.submissions):
            _copy_commands(recorder, find_function(module, f"record_step.{number}"))
