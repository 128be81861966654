"""Rewrites each operation to one canonical form, so that later passes have few forms to match.

%1 = aten.contiguous %0                      %2 = aten.permute %0, [0, 2, 1, 3]
%2 = aten.transpose.int %1, 1, 2       =>    %3 = aten.view %2, [1, -1, 96]
%3 = aten.reshape %2, [1, %tokens, 96]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.graph import erase_dead_ops, functions, name_of, ops_in, producer, replace_op
from kvpass.ir.tensors import is_tensor
from kvpass.passes.patterns import (
    Pattern,
    arithmetic,
    broadcasts,
    complex_numbers,
    convolutions,
    data_movement,
    dense_experts,
    routing,
    token_axis,
)
from kvpass.passes.patterns.doubles import narrow_doubles

_ANNOTATIONS = (
    "aten._assert_tensor_metadata",
    "aten._assert_scalar",
    "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size",
    "bind_symbolic_shape",
)
# Each phase is one walk, in which an op takes the first pattern that applies. A dense mixture is known by
# its router's own ops, so those are rewritten last.
_PHASES: Sequence[Sequence[dict[str, Pattern]]] = (
    (
        token_axis.PATTERNS,
        broadcasts.PATTERNS,
        data_movement.PATTERNS,
        arithmetic.PATTERNS,
        complex_numbers.PATTERNS,
    ),
    (dense_experts.PATTERNS, convolutions.PATTERNS),
    (routing.PATTERNS, {"aten.cat": data_movement.cat_after_tokens}),
)
SIMPLIFIED_OPS = frozenset(name for phase in _PHASES for patterns in phase for name in patterns)


def _is_ranked(op: ir.Operation) -> bool:
    tensors = [value for value in [*op.operands, *op.results] if str(value.type).startswith("!torch.vtensor")]
    return all(map(is_tensor, tensors)) and all(map(is_tensor, op.results))


def _rewrite(op: ir.Operation, phase: Sequence[dict[str, Pattern]]) -> None:
    name = name_of(op)
    patterns = [each[name] for each in phase if name in each]
    for pattern in patterns if patterns and _is_ranked(op) else ():
        if values := pattern(op):
            replace_op(op, *values)
            # The new op may match another pattern.
            if len(values) == 1 and (new := producer(values[0])) is not None and name_of(new) != name:
                _rewrite(new, phase)
            return


@dataclass(frozen=True)
class Simplify:
    name: ClassVar[str] = "simplify"

    def run(self, module: ir.Operation) -> None:
        for function in functions(module):
            for op in ops_in(function, *_ANNOTATIONS):
                op.erase()
            narrow_doubles(function)
            for phase in _PHASES:
                for op in ops_in(function):
                    _rewrite(op, phase)
            erase_dead_ops(function)
