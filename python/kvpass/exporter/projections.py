"""What each projection's weights are, which decides how a kernel may round its input."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from iree.compiler import ir

from kvpass.ir.attention import decoder_function
from kvpass.ir.evaluate import evaluate
from kvpass.ir.experts import PROJECTIONS, is_head_projection
from kvpass.ir.graph import ancestors, name_of, ops_in
from kvpass.ir.parameters import is_constant, stored_dtype
from kvpass.ir.tensors import shape_of
from kvpass.quantisation.config import CODE_BITS
from kvpass.quantisation.packing import arrange, as_matrices
from kvpass.targets.arithmetic import field_for
from kvpass.targets.kernels.abi import INT8_GROUP, Dot
from kvpass.targets.target import Target


@dataclass(frozen=True)
class Weights:
    stored: str  # a float type, or a quantised weight's codes
    group: int = 0  # the columns that share a scale
    is_head: bool = False  # its errors go straight into the logits, and a prefill hardly uses it
    scales_fours: bool = False  # in int8, it takes the scaled product

    @property
    def kind(self) -> str:
        """The field of `Arithmetic` that applies."""
        return field_for(self.stored) if self.group else "floats"

    @property
    def takes_int8(self) -> bool:
        return self.group > 0 and self.group % INT8_GROUP == 0 and not self.is_head


def output_head(module: ir.Operation) -> ir.Operation:
    """Of a module on one device."""
    return ops_in(decoder_function(module), *PROJECTIONS)[-1]


def roundable_projections(
    module: ir.Operation, target: Target, read_parameter: Callable[[str], torch.Tensor]
) -> dict[ir.Operation, Weights]:
    """The decoder's, but for those that every target computes in f32."""
    found: dict[ir.Operation, Weights] = {}
    groups: dict[object, int] = {}
    head = output_head(module)
    for op in ops_in(decoder_function(module), *PROJECTIONS, "aten.matmul"):
        weight, is_by_head = op.operands[1], is_head_projection(op)
        if not (is_by_head or (name_of(op) in PROJECTIONS and is_constant(weight))):
            continue
        if (stored := stored_dtype(weight)) not in CODE_BITS:
            found[op] = Weights(stored)
        elif stored != "fp8":
            sources = [each for each in ancestors([weight]) if "grouping" in each.attributes]
            alike = (
                name_of(op),
                shape_of(weight),
                stored,
                *(str(each.attributes["grouping"]) for each in sources),
            )
            if alike not in groups:
                matrices = evaluate(weight, read_parameter=read_parameter)
                arrangement = arrange(as_matrices(matrices.mT if is_by_head else matrices))
                groups[alike] = arrangement.layout.group if arrangement else 0
            if groups[alike]:
                scales_fours = target.dot_for("int8", stored) == Dot.I8_SCALED
                found[op] = Weights(stored, groups[alike], op == head, scales_fours)
    return found
