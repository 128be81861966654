"""Has IREE record a function's submissions once, also those that bind only globals, in its `stream` IR.

    %a = util.global.load @scratch.0            %a = util.global.load @scratch.0
                                          =>    %late = util.optimization_barrier %a
    stream.cmd.execute with(%a, %weights)       stream.cmd.execute with(%late, %weights)

IREE replays only commands with a buffer that is bound as they are submitted, and it binds an immutable global
as they are recorded. Between two exchanges of several devices, an MLP has only weights and scratch.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import block_of, ops_in, produced_by
from kvpass.ir.symbols import find_function


@dataclass(frozen=True)
class ReplaySteps:
    name: ClassVar[str] = "replay-steps"
    function: str = "forward_one"

    def run(self, module: ir.Operation) -> None:
        for op in ops_in(find_function(module, self.function), "stream.cmd.execute"):
            buffers = list(op.operands)[: len(block_of(op).arguments)]
            if buffers and all(produced_by(each, "util.global.load") for each in buffers):
                late = Builder(op).create("util.optimization_barrier", [buffers[0].type], buffers[:1])
                op.operands[0] = late.result
