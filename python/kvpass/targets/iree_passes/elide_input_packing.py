"""Removes the `pack_inputs` kernel's dispatches for a single token, in IREE's `stream` IR.

    stream.cmd.dispatch @kernels::@pack_inputs_0[%workers, %c1]
    stream.cmd.dispatch @kernels::@linear_1[%workers, %c1]    =>    stream.cmd.dispatch @kernels::@linear_1...

For one token that kernel does nothing, and the projection does not read its result. But each dispatch costs
a barrier. By this phase the result is only a range of the function's temporaries, so nothing replaces it.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.graph import nested_ops, produced_by
from kvpass.targets.kernels.dispatch import EXECUTABLE

_PREFIXES = (f"@{EXECUTABLE}::@pack_inputs_", "@pack_inputs_")  # on CUDA, each has an executable of its own


def _packs_one_token(dispatch: ir.Operation) -> bool:
    if not str(dispatch.attributes["entry_points"][0]).startswith(_PREFIXES):
        return False
    workload = dispatch.operands[: dispatch.attributes["operandSegmentSizes"][0]]
    tokens = produced_by(workload[-1], "arith.constant")
    return tokens is not None and tokens.attributes["value"].value == 1


@dataclass(frozen=True)
class ElideInputPacking:
    name: ClassVar[str] = "elide-input-packing"

    def run(self, module: ir.Operation) -> None:
        for dispatch in nested_ops(module, "stream.cmd.dispatch"):
            if _packs_one_token(dispatch):
                dispatch.erase()
