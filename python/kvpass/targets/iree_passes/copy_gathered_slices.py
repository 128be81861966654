"""Copies a slice before elements are gathered from it, in `linalg` IR.

    %s = tensor.extract_slice %x                       %s = tensor.extract_slice %x
    linalg.generic { tensor.extract %s[%i] }    =>     %copy = flow.tensor.clone %s
                                                       linalg.generic { tensor.extract %copy[%i] }

IREE 3.14 fuses the two, and its code for CUDA and HIP then reads the slice as if its rows were contiguous.
It fuses nothing across a clone, and drops the clone itself later.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import nested_ops, produced_by

_VIEWS = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.cast")


def _is_slice(value: ir.Value) -> bool:
    while view := produced_by(value, *_VIEWS):
        value = view.operands[0]
    return produced_by(value, "tensor.extract_slice") is not None


@dataclass(frozen=True)
class CopyGatheredSlices:
    name: ClassVar[str] = "copy-gathered-slices"

    def run(self, module: ir.Operation) -> None:
        for generic in nested_ops(module, "linalg.generic"):
            for extract in nested_ops(generic, "tensor.extract"):
                if _is_slice(source := extract.operands[0]):
                    builder = Builder(generic)
                    operands = [source, *builder.dynamic_sizes(source)]
                    extract.operands[0] = builder.create("flow.tensor.clone", [source.type], operands).result
