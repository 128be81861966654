"""Turns each crossing between devices into plain ops that use the other devices' values.

    %s0, %s1 = kvpass.all_reduce(%p0, %p1)    =>    %s0 = add %p0, %p1    on 0
                                                    %s1 = add %p0, %p1    on 1
    kvpass.all_gather(%a, %b)                 =>    cat(%a, %b)           on each device that takes it
    kvpass.send(%a)                           =>    %a

`insert-transfers` then moves those values.
"""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.devices import ALL_GATHER, ALL_REDUCE, SEND, result_devices
from kvpass.ir.graph import functions, name_of, ops_in, replace_op


def _lowered(op: ir.Operation, builder: Builder) -> ir.Value:
    """The op's result on the builder's device."""
    if name_of(op) == ALL_GATHER:
        return builder.cat(list(op.operands), op.attributes["axis"].value)
    if name_of(op) == ALL_REDUCE:
        # Every device adds in the same order, so that their copies of the result stay equal to the last bit.
        return reduce(builder.add, op.operands)
    return op.operands[0]


@dataclass(frozen=True)
class LowerCrossings:
    name: ClassVar[str] = "lower-crossings"

    def run(self, module: ir.Operation) -> None:
        for function in functions(module):
            for op in ops_in(function, ALL_GATHER, ALL_REDUCE, SEND):
                replace_op(op, *(_lowered(op, Builder(op, device)) for device in result_devices(op)))
