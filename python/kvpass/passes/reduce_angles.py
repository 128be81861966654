"""Takes whole turns out of an angle before its sine or cosine, without rounding.

    cos %x    =>    cos (%x - turns * 6.25 - turns * 0.033203125 - turns * -0.0000178...)

IREE's own sine loses a bit of precision each time the angle doubles, and RoPE's angles are as large as the
position. Each of the first two parts of 2 pi has five bits, so their products are exact up to
position three million.
"""

import logging
import math
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import functions, literal, ops_in, produced_by
from kvpass.ir.tensors import carries_tokens, type_of

log = logging.getLogger(__name__)

_TURN_PARTS = (6.25, 0.033203125, math.tau - 6.25 - 0.033203125)


def _is_reduced(angle: ir.Value) -> bool:
    last_step = produced_by(angle, "aten.sub.Tensor")
    return last_step is not None and literal(last_step.operands[2]) == _TURN_PARTS[-1]


@dataclass(frozen=True)
class ReduceAngles:
    name: ClassVar[str] = "reduce-angles"

    def run(self, module: ir.Operation) -> None:
        reduced: dict[ir.Value, ir.Value] = {}
        for op in (op for function in functions(module) for op in ops_in(function, "aten.sin", "aten.cos")):
            angle, builder = op.operands[0], Builder(op)
            if not carries_tokens(angle) or type_of(angle).dtype != "f32" or _is_reduced(angle):
                continue
            if angle not in reduced:
                rest = angle
                turns = builder.pointwise("floor", builder.pointwise("mul.Scalar", angle, 1 / math.tau))
                for part in _TURN_PARTS:
                    rest = builder.pointwise("sub.Tensor", rest, turns, part)
                reduced[angle] = rest
            op.operands[0] = reduced[angle]
        log.debug("%s: %d angles", self.name, len(reduced))
