"""Says, as operations on parameters, how weights are laid out for the kernels."""

from collections.abc import Sequence
from math import prod

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.parameters import stored_dtype
from kvpass.ir.tensors import TensorType, is_tensor, shape_of, type_of
from kvpass.targets.kernels.abi import PANEL, WEIGHT_ELEMENTS, Element

HALF = PANEL // 2

# Some output columns of one projection. The weight and bias of experts have a further, leading axis.
Columns = tuple[ir.Operation, np.ndarray]


def weight_of(builder: Builder, columns: Columns) -> ir.Value:
    return builder.take(columns[0].operands[1], -2, columns[1].ravel().tolist())


def biases_of(builder: Builder, parts: Sequence[Columns]) -> list[ir.Value] | None:
    """Each part's bias, zeros if only the others have one; None if none has."""

    def bias_of(linear: ir.Operation, columns: np.ndarray) -> ir.Value:
        if is_tensor(linear.operands[2]):
            return builder.take(linear.operands[2], -1, columns.ravel().tolist())
        shape = (*shape_of(linear.operands[1])[:-2], columns.size)
        return builder.aten("zeros", TensorType(shape), shape, None, None, None, None)

    has_bias = any(is_tensor(linear.operands[2]) for linear, _ in parts)
    return [bias_of(*part) for part in parts] if has_bias else None


def _in_panels(builder: Builder, parts: Sequence[ir.Value], trailing: int) -> ir.Value:
    """[panel][half][16][...]: the rows of one part, or of a gate and an up projection side by side."""
    halves, tensor = 2 // len(parts), type_of(parts[0])
    axis = tensor.rank - 1 - trailing
    if extra := -tensor.shape[axis] % (halves * HALF):
        tensor, padding = tensor.with_size(axis, tensor.shape[axis] + extra), [0, 0] * trailing + [0, extra]
        parts = [builder.aten("constant_pad_nd", tensor, part, padding, 0.0) for part in parts]
    shape = (prod(tensor.shape[: axis + 1]) // (halves * HALF), halves, HALF, *tensor.shape[axis + 1 :])
    return builder.cat([builder.view(part, shape) for part in parts], 1)


def pack_weights(builder: Builder, parts: Sequence[ir.Value]) -> tuple[ir.Value, Element]:
    """[panel][depth][32], in the type that the weights were stored in."""
    panels = _in_panels(builder, parts, 1)
    dtype = stored_dtype(panels)
    element = WEIGHT_ELEMENTS[dtype]
    order = [0, 3, 2, 1] if element == Element.BF16_PAIRS else [0, 3, 1, 2]
    return builder.convert(builder.permute(panels, order), dtype), element


def pack_biases(builder: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    panels = _in_panels(builder, parts, 0)
    return builder.view(panels, (shape_of(panels)[0] * PANEL,))
