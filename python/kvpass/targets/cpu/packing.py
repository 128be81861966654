"""Says, as operations on parameters, how weights are laid out for the kernels."""

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.parameters import stored_dtype
from kvpass.ir.tensors import TensorType, is_tensor, shape_of, type_of
from kvpass.targets.cpu.kernel_abi import PANEL, WEIGHT_ELEMENTS, Element

HALF = PANEL // 2

# Some output columns of one `aten.linear`.
Columns = tuple[ir.Operation, np.ndarray]


def weight_of(builder: Builder, columns: Columns) -> ir.Value:
    return builder.take(columns[0].operands[1], 0, columns[1].ravel().tolist())


def biases_of(builder: Builder, parts: Sequence[Columns]) -> list[ir.Value] | None:
    """Each part's bias, zeros if only the others have one; None if none has."""
    if not any(is_tensor(linear.operands[2]) for linear, _ in parts):
        return None
    return [
        builder.take(linear.operands[2], 0, columns.ravel().tolist())
        if is_tensor(linear.operands[2])
        else builder.aten("zeros", TensorType((columns.size,)), [columns.size], None, None, None, None)
        for linear, columns in parts
    ]


def _pad_rows(builder: Builder, value: ir.Value, multiple: int) -> ir.Value:
    tensor = type_of(value)
    extra = -tensor.shape[0] % multiple
    padding = [0, 0] * (tensor.rank - 1) + [0, extra]
    padded = tensor.with_size(0, tensor.shape[0] + extra)
    return builder.aten("constant_pad_nd", padded, value, padding, 0.0) if extra else value


def _in_panels(builder: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    """[panel][half][16][...]: the rows of one part, or of a gate and an up projection side by side."""
    halves = 2 // len(parts)
    padded = [_pad_rows(builder, part, halves * HALF) for part in parts]
    panels, rest = shape_of(padded[0])[0] // (halves * HALF), shape_of(parts[0])[1:]
    return builder.cat([builder.view(part, (panels, halves, HALF, *rest)) for part in padded], 1)


def pack_weights(builder: Builder, parts: Sequence[ir.Value]) -> tuple[ir.Value, Element]:
    """[panel][depth][32], in the type that the weights were stored in."""
    panels = _in_panels(builder, parts)
    dtype = stored_dtype(panels)
    element = WEIGHT_ELEMENTS[dtype]
    order = [0, 3, 2, 1] if element == Element.BF16_PAIRS else [0, 3, 1, 2]
    return builder.convert(builder.permute(panels, order), dtype), element


def pack_biases(builder: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    panels = _in_panels(builder, parts)
    return builder.view(panels, (shape_of(panels)[0] * PANEL,))
