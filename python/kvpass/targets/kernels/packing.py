"""Packs weights into the kernels' layout, as ops on parameters that `fold-weights` then evaluates."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from iree.compiler import ir

from kvpass.ir.bf12 import build_pack_bf12
from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import RefusalError, describe
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import producer
from kvpass.ir.packing import build_pack
from kvpass.ir.parameters import parameter_keys, stored_dtype
from kvpass.ir.tensors import TensorType, is_tensor, shape_of, type_of
from kvpass.quantisation.config import CODE_BITS
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.kernels.abi import (
    DOTS,
    INT8_GROUP,
    PANEL,
    SLAB,
    WEIGHT_ELEMENTS,
    Dot,
    Element,
    WeightFormat,
    chunk_rows,
)
from kvpass.targets.kernels.matchers import Norm
from kvpass.targets.target import Target

if TYPE_CHECKING:
    from kvpass.quantisation.packing import Arrangement, WeightLayout

log = logging.getLogger(__name__)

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


def norm_weights_of(builder: Builder, norm: Norm) -> ir.Value:
    return builder.cat(norm.weights or [builder.floats([1.0] * shape_of(norm.source)[-1])], 0)


def _in_panels(builder: Builder, parts: Sequence[ir.Value], trailing: int) -> ir.Value:
    """[panel][half][16][...]: the rows of one part, or of a gate and an up projection side by side."""
    halves, tensor = 2 // len(parts), type_of(parts[0])
    axis = tensor.rank - 1 - trailing
    if extra := -tensor.shape[axis] % (halves * HALF):
        tensor, padding = tensor.with_size(axis, tensor.shape[axis] + extra), [0, 0] * trailing + [0, extra]
        parts = [builder.aten("constant_pad_nd", tensor, part, padding, 0.0) for part in parts]
    shape = (prod(tensor.shape[: axis + 1]) // (halves * HALF), halves, HALF, *tensor.shape[axis + 1 :])
    return builder.cat([builder.view(part, shape) for part in parts], 1)


def _in_slabs(builder: Builder, panels: ir.Value) -> ir.Value:
    """As lib/cuda/slabs.cuh has them, with the depth padded to whole slabs."""
    count, *_, depth = shape_of(panels)
    if extra := -depth % SLAB:
        padded = type_of(panels).with_size(-1, depth + extra)
        panels = builder.aten("constant_pad_nd", padded, panels, [0, extra], 0.0)
    slabs = builder.permute(builder.view(panels, (count, PANEL, (depth + extra) // SLAB, SLAB)), [0, 2, 1, 3])
    # One permutation of all these short axes would take three times as long.
    order = np.arange(PANEL * SLAB).reshape(8, 2, 2, 4, 2, 2, 2).transpose(4, 1, 0, 3, 5, 2, 6)
    return builder.take(
        builder.view(slabs, (prod(shape_of(slabs)[:2]), order.size)), 1, order.ravel().tolist()
    )


def format_of(layout: WeightLayout, dot: Dot) -> dict[str, Any]:
    codes, scales = Element[layout.codes.upper()], Element[layout.scale_dtype.upper()]
    flags = layout.has_zeros, layout.has_order, dot
    return asdict(WeightFormat(codes, layout.group, layout.groups, scales, *flags))


def bf12_format(depth: int, dot: Dot) -> WeightFormat:
    """A group is a chunk."""
    group = chunk_rows(depth)
    return WeightFormat(Element.BF12, group, -(-depth // group), dot=dot)


@dataclass(frozen=True)
class WeightPacker:
    target: Target
    read_parameter: Callable[[str], Any] | None = None  # quantised and 12-bit layouts depend on the values
    arithmetic: Arithmetic = Arithmetic()  # noqa: RUF009
    head_keys: frozenset[str] = frozenset()  # the output head's parameters, whose inputs are never int8

    def would_widen(self, matrices: ir.Value) -> bool:
        """Whether they are quantised in groups that a product along their last axis cuts across."""
        if self.read_parameter is None or stored_dtype(matrices) not in CODE_BITS:
            return False
        return self._arrangement(matrices) is None

    def _arrangement(self, matrices: ir.Value) -> Arrangement | None:
        from kvpass.quantisation.packing import arrange  # here, as it imports torch

        return arrange(evaluate(matrices, read_parameter=self.read_parameter))

    def pack(self, builder: Builder, parts: Sequence[ir.Value]) -> tuple[ir.Value, dict[str, Any]]:
        """The panels, in the type that the weights were stored in, and the constants that describe them."""
        panels, (*matrices, _, depth) = _in_panels(builder, parts, 1), shape_of(parts[0])
        dtype = stored_dtype(panels)
        if dtype in CODE_BITS:
            rows = shape_of(panels)[0] * PANEL // prod(matrices)
            if packed := self._quantised(builder, builder.view(panels, (prod(matrices), rows, depth))):
                return packed
            dtype = "f32"
        dot = DOTS[self.arithmetic.floats] if dtype == stored_dtype(panels) else Dot.F32
        if dtype == "bf16" and (packed := self._in_12_bits(builder, panels, bf12_format(depth, dot))):
            return packed
        if dtype != "f32" and self.target.reads_slabs:
            slabs = WeightFormat(Element[dtype.upper()], SLAB, -(-depth // SLAB), dot=dot)
            return builder.convert(_in_slabs(builder, panels), dtype), asdict(slabs)
        element = WEIGHT_ELEMENTS[dtype]
        order = [0, 3, 2, 1] if element == Element.BF16_PAIRS else [0, 3, 1, 2]
        weight = builder.permute(panels, order)
        if dtype != stored_dtype(panels):  # arithmetic, so that it is folded as plain numbers
            weight = builder.pointwise("mul.Scalar", weight, 1.0)
        return builder.convert(weight, dtype), asdict(WeightFormat(element, 1, depth, dot=dot))

    def _in_12_bits(
        self, builder: Builder, panels: ir.Value, described: WeightFormat
    ) -> tuple[ir.Value, dict[str, Any]] | None:
        if self.read_parameter is None or not self.target.reads_bf12:
            return None
        count, *_, depth = shape_of(panels)
        rows = builder.convert(builder.view(panels, (count * PANEL, depth)), "bf16")
        values = evaluate(rows, read_parameter=self.read_parameter)
        packed = build_pack_bf12(builder, rows, values, described.group)
        return None if packed is None else (packed, asdict(described))

    def _quantised(self, builder: Builder, matrices: ir.Value) -> tuple[ir.Value, dict[str, Any]] | None:
        if self.read_parameter is None:
            raise RefusalError(
                producer(matrices), "quantised weights are packed from their checkpoint; use export"
            )
        if (arrangement := self._arrangement(matrices)) is None:
            log.info(
                "a quantised weight at %s is used across its groups, so it is kept in f32",
                describe(builder.location),
            )
            return None
        dot = self._dot_for(arrangement.layout, is_head=parameter_keys([matrices]) == self.head_keys)
        return build_pack(builder, matrices, arrangement), format_of(arrangement.layout, dot)

    def _dot_for(self, layout: WeightLayout, is_head: bool) -> Dot:
        dtype = self.arithmetic.for_codes(layout.codes)
        if dtype == "int8" and (is_head or layout.group % INT8_GROUP):
            dtype = self.target.fastest_arithmetic.without_int8().for_codes(layout.codes)
        return self.target.dot_for(dtype, layout.codes)


def pack_biases(builder: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    panels = _in_panels(builder, parts, 0)
    return builder.view(panels, (shape_of(panels)[0] * PANEL,))
