"""Keeps the command buffers that a function records for the sizes of its arguments, in IREE's `hal` IR.

    %n = hal.buffer_view.dim %tokens            %n = hal.buffer_view.dim %tokens
    %bytes = arith.muli %n, %c64                %bytes = arith.muli %n, %c64
                                          =>    %first = util.call @f.find_recordings(%n)
    %commands = util.call @record(%bytes)       %commands = util.call @f.replay.0(%first, %bytes)

IREE replays only commands whose sizes are all fixed at load. Under `INDIRECT_COMMANDS` it outlines the others
into functions too, and binds each buffer that can change when it submits them. So a recording depends on its
function's arguments alone. Where those follow from the sizes, it serves every call with the same sizes.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import nested_ops, ops_in, replace_op
from kvpass.ir.symbols import append_symbols, find_function, render, symbol_name
from kvpass.targets.iree_passes.size_arithmetic import determined_by, is_fixed_at_load

INDIRECT_COMMANDS = "--iree-hal-force-indirect-command-buffers"

# A direct-mapped cache, by the token count: drafts of several lengths alternate.
_WAYS = 8
_ONE_SHOT = 1  # a bit of a command buffer's mode


def _gives_commands(op: ir.Operation) -> bool:
    return op.name == "util.call" and [str(each.type) for each in op.results] == ["!hal.command_buffer"]


def _is_replayable(recorder: ir.Operation) -> bool:
    creations = ops_in(recorder, "hal.command_buffer.create")
    return (
        len(creations) == 1
        and not creations[0].attributes["modes"].value & _ONE_SHOT
        and all(map(is_fixed_at_load, nested_ops(recorder, "util.global.load")))
        and not nested_ops(recorder, "util.call")
    )


@dataclass(frozen=True)
class ReplayBatches:
    name: ClassVar[str] = "replay-batches"
    function: str = "forward_embeddings"

    def run(self, module: ir.Operation) -> None:
        function = find_function(module, self.function)
        symbols = {symbol_name(op): op for op in ops_in(module)}
        head = takewhile(lambda op: not _gives_commands(op), ops_in(function))
        sizes = [op.result for op in head if op.name == "hal.buffer_view.dim"]
        known = set(determined_by(function, sizes))
        calls = [
            op
            for op in filter(_gives_commands, ops_in(function))
            if known.issuperset(op.operands) and _is_replayable(symbols[op.attributes["callee"].value])
        ]
        if not sizes or not calls:
            return
        recorders = [
            (op.attributes["callee"].value, [str(each.type) for each in op.operands]) for op in calls
        ]
        values = {
            "function": self.function,
            "ways": _WAYS,
            "size_numbers": range(len(sizes)),
            "size_count": len(sizes),
            "all_sizes": _WAYS * len(sizes),
            "recorders": recorders,
            "declarations": dict(recorders),
            "recording_count": len(recorders),
            "all_recordings": _WAYS * len(recorders),
        }
        append_symbols(module, render(__package__, "recordings.mlir.j2", **values))
        first = self._call(calls[0], "find_recordings", sizes, ir.IndexType.get())
        for number, op in enumerate(calls):
            replace_op(op, self._call(op, f"replay.{number}", [first, *op.operands], op.result.type))

    def _call(self, before: ir.Operation, name: str, operands: list[ir.Value], result: ir.Type) -> ir.Value:
        callee = ir.FlatSymbolRefAttr.get(f"{self.function}.{name}")
        return Builder(before).create("util.call", [result], operands, {"callee": callee}).result
