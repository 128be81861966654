"""Makes the entry points that write pages and page tables end only when their copies have, in `stream` IR.

    %done = stream.cmd.execute with(%pool)    =>    %done = stream.cmd.execute with(%pool)
                                                    stream.timepoint.await %done => %pool

Work that is still pending when the next call submits its own can meet a race in IREE's Vulkan queues.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import ops_in
from kvpass.ir.symbols import symbol_name

_WRITERS = ("write_pages", "write_table")
_AWAIT = "stream.timepoint.await"


@dataclass(frozen=True)
class AwaitWrites:
    name: ClassVar[str] = "await-writes"

    def run(self, module: ir.Operation) -> None:
        for function in [op for op in ops_in(module) if symbol_name(op) in _WRITERS]:
            for block in function.regions[0].blocks:
                ops = [each.operation for each in block.operations]
                for op, following in pairwise(ops):
                    if op.name == "stream.cmd.execute" and following.name != _AWAIT:
                        _await(op, Builder(following))


def _await(op: ir.Operation, builder: Builder) -> None:
    resource, size = op.operands[0], op.operands[len(op.regions[0].blocks[0].arguments)]
    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 1, 1])}
    ready = builder.create(_AWAIT, [resource.type], [resource, size, op.result], segments).result
    builder.create("util.optimization_barrier", [ready.type], [ready])  # without a use, IREE drops the wait
