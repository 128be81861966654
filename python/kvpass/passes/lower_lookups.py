"""Turns a lookup in one device's part of the vocabulary into a masked embedding.

kvpass.lookup(%table, %ids) {first_id = 50}    =>    %own = %ids - 50
                                                     where(%own in range, %table[clamp %own], 0)
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.devices import LOOKUP
from kvpass.ir.graph import functions, ops_in, replace_op
from kvpass.ir.tensors import shape_of, type_of


def _lower(op: ir.Operation) -> None:
    builder, (table, ids) = Builder(op), op.operands
    own = builder.pointwise("sub.Scalar", ids, op.attributes["first_id"].value, 1)
    clamped = builder.pointwise("clamp", own, 0, shape_of(table)[0] - 1)
    is_held = builder.view(builder.pointwise("eq.Tensor", own, clamped, dtype="i1"), (*shape_of(ids), 1))
    rows = builder.aten("embedding", type_of(op.result), table, clamped, -1, False, False)
    replace_op(op, builder.pointwise("where.ScalarOther", is_held, rows, 0.0))


@dataclass(frozen=True)
class LowerLookups:
    name: ClassVar[str] = "lower-lookups"

    def run(self, module: ir.Operation) -> None:
        for op in (op for function in functions(module) for op in ops_in(function, LOOKUP)):
            _lower(op)
