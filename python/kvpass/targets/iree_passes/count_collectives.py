"""Takes each collective's count of elements from its buffer's length, in `stream` IR.

                                                %count = arith.divui %bytes, %c4
    stream.cmd.collective<f32>[%wrong]    =>    stream.cmd.collective<f32>[%count]

IREE makes the count a constant of the tensor's type, which is nonsense if that has a dynamic size.
"""

import re
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import nested_ops, produced_by

_COUNT = 1  # among the operands, which end with the buffers' lengths


@dataclass(frozen=True)
class CountCollectives:
    name: ClassVar[str] = "count-collectives"

    def run(self, module: ir.Operation) -> None:
        for op in nested_ops(module, "stream.cmd.collective"):
            if produced_by(op.operands[_COUNT], "arith.constant") is None:
                continue
            submission = op
            while submission.name != "stream.cmd.execute":
                submission = submission.parent.operation
            builder, (bits,) = Builder(submission), re.findall(r"[fi](\d+)>", str(op.attributes["op"]))
            operands = [op.operands[len(op.operands) - 1], builder.index(int(bits) // 8)]
            op.operands[_COUNT] = builder.create("arith.divui", [ir.IndexType.get()], operands).result
