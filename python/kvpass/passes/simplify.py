"""Leaves one spelling of each operation, so that later passes match few.

%1 = aten.contiguous %0                      %2 = aten.permute %0, [0, 2, 1, 3]
%2 = aten.transpose.int %1, 1, 2       =>    %3 = aten.view %2, [1, -1, 96]
%3 = aten.reshape %2, [1, %tokens, 96]
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.graph import erase_dead_ops, functions, name_of, ops_in, replace_op
from kvpass.ir.tensors import is_tensor
from kvpass.passes.spellings import arithmetic, moves, routing

_ANNOTATIONS = (
    "aten._assert_tensor_metadata",
    "aten._assert_scalar",
    "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size",
    "bind_symbolic_shape",
)
_PATTERNS = moves.PATTERNS | arithmetic.PATTERNS | routing.PATTERNS


def _is_ranked(op: ir.Operation) -> bool:
    tensors = [value for value in [*op.operands, *op.results] if str(value.type).startswith("!torch.vtensor")]
    return all(map(is_tensor, tensors)) and all(map(is_tensor, op.results))


@dataclass(frozen=True)
class Simplify:
    name: ClassVar[str] = "simplify"

    def run(self, module: ir.Operation) -> None:
        for function in functions(module):
            for op in ops_in(function, *_ANNOTATIONS):
                op.erase()
            for op in ops_in(function, *_PATTERNS):
                if _is_ranked(op) and (values := _PATTERNS[name_of(op)](op)):
                    replace_op(op, *values)
            erase_dead_ops(function)
