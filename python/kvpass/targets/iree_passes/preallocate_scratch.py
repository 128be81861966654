"""Gives a function's temporaries memory of their own, once, in IREE's `stream` IR.

    %a, %ready = stream.resource.alloca await(%t)         %a = util.global.load @scratch.0
    %done = stream.cmd.execute await(%ready) with(%a)     %done = stream.cmd.execute await(%t) with(%a)
    stream.resource.dealloca await(%done) %a        =>

A decode step on several devices otherwise queues four times as many allocations as it does submissions.
Nothing is shared between temporaries, and a call ends only when its work has, so no use can overlap another.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import block_of, ops_in, produced_by, replace_op, users
from kvpass.ir.symbols import append_symbols, find_function, load_global, render, symbol_name

_TIMEPOINT = "!stream.timepoint"


def _awaited(op: ir.Operation) -> ir.Value:
    waits = [operand for operand in op.operands if str(operand.type) == _TIMEPOINT]
    return (
        waits[0]
        if waits
        else Builder(op).create("stream.timepoint.immediate", [ir.Type.parse(_TIMEPOINT)]).result
    )


@dataclass(frozen=True)
class PreallocateScratch:
    name: ClassVar[str] = "preallocate-scratch"
    function: str = "forward_one"

    def run(self, module: ir.Operation) -> None:
        function = find_function(module, self.function)
        allocations, buffers = [], []
        for op in ops_in(function, "stream.resource.alloca"):
            size = produced_by(op.operands[0], "arith.constant")
            if size is not None and str(op.results[0].type) == "!stream.resource<transient>":
                allocations.append(op)
                buffers.append(
                    {"size": size.attributes["value"].value, "affinity": op.attributes["affinity"]}
                )
        append_symbols(module, render(__package__, "scratch.mlir.j2", buffers=buffers))
        # IREE records a function's commands at load, in module order, so it must follow the buffers.
        block_of(module).append(function)
        declarations = {symbol_name(op): op for op in ops_in(module)}
        for number, op in enumerate(allocations):
            for release in users(op.results[0]):
                if release.name == "stream.resource.dealloca":
                    replace_op(release, _awaited(release))
            replace_op(op, load_global(Builder(op), declarations[f"scratch.{number}"]), _awaited(op))
