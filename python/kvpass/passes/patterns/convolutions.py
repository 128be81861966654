"""Causal convolutions and token shifts become `kvpass.causal_conv`, which can keep past tokens as a state.

conv1d (pad %x, [2, 0]), %w       =>    kvpass.causal_conv %x, %w
cat (%first, %x[:, :-1])          =>    kvpass.causal_conv (%x - %first), [1, 0] + %first
"""

from dataclasses import dataclass
from functools import reduce

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import items_of, literal, produced_by
from kvpass.ir.parameters import is_constant
from kvpass.ir.recurrent import Convolution
from kvpass.ir.tensors import DYNAMIC, TensorType, is_tensor, shape_of, type_of
from kvpass.passes.patterns import Pattern, Replacement


@dataclass(frozen=True)
class _Padded:
    rows: ir.Value  # [1, tokens, channels]
    count: int  # of the padding rows before them
    fill: ir.Value | None = None  # [channels]: a padding row; None for zeros

    def less_fill(self, builder: Builder) -> ir.Value:
        return self.rows if self.fill is None else builder.pointwise("sub.Tensor", self.rows, self.fill, 1)


def _delayed(builder: Builder, rows: ir.Value, tokens: int) -> ir.Value:
    """Shifts the rows later by that many tokens, with zeros before the first."""
    channels = shape_of(rows)[2]
    taps = builder.view(builder.floats([1.0] * channels + [0.0] * channels), (2, channels))
    return Convolution(rows, taps, None, tokens).build(builder) if tokens else rows


def _by_group(builder: Builder, rows: ir.Value, weight: ir.Value, groups: int) -> ir.Value:
    """Projects by a weight of [outputs, a group's inputs]."""
    outputs, depth = shape_of(weight)
    if groups == 1:
        return builder.linear(rows, weight, None)
    heads = builder.permute(builder.view(rows, (1, DYNAMIC, groups, depth)), [0, 2, 1, 3])
    matrices = builder.permute(builder.view(weight, (groups, outputs // groups, depth)), [0, 2, 1])
    result = builder.aten("matmul", type_of(heads).with_size(3, outputs // groups), heads, matrices)
    return builder.view(builder.permute(result, [0, 2, 1, 3]), (1, DYNAMIC, outputs))


def _output_on_fill(
    builder: Builder, fill: ir.Value | None, weight: ir.Value, bias: ir.Value
) -> ir.Value | None:
    """What the convolution gives where it sees only the fill."""
    if fill is None:
        return bias if is_tensor(bias) else None
    outputs, depth, taps = shape_of(weight)
    groups = shape_of(fill)[0] // depth
    by_group = builder.view(weight, (groups, outputs // groups, depth, taps))
    terms = builder.pointwise("mul.Tensor", by_group, builder.view(fill, (groups, 1, depth, 1)))
    sums = builder.aten("sum.dim_IntList", TensorType(shape_of(terms)[:2]), terms, [2, 3], False, None)
    sums = builder.view(sums, (outputs,))
    return builder.add(sums, bias) if is_tensor(bias) else sums


def _padded(builder: Builder, value: ir.Value) -> _Padded | None:
    """`value` is [1, channels, tokens and the padding before them]."""
    if shape_of(value)[::2] != (1, DYNAMIC) or type_of(value).dtype != "f32":
        return None
    if pad := produced_by(value, "aten.constant_pad_nd"):
        sizes, fill = map(literal, pad.operands[1:])
        is_before = isinstance(sizes, list) and isinstance(sizes[0], int) and all(n == 0 for n in sizes[1:])
        return (
            _Padded(builder.permute(pad.operands[0], [0, 2, 1]), sizes[0])
            if is_before and fill == 0
            else None
        )
    op = produced_by(value, "aten.conv1d")
    source = _padded(builder, op.operands[0]) if op and literal(op.operands[4]) == [0] else None
    return _convolved(builder, op, source) if op and source else None


def _convolved(builder: Builder, op: ir.Operation, source: _Padded) -> _Padded | None:
    weight, bias = op.operands[1:3]
    stride, _, (dilation,), groups = map(literal, op.operands[3:])
    outputs, depth, taps = shape_of(weight)
    count = source.count - (taps - 1) * dilation
    if stride != [1] or count < 0 or not all(is_constant(each) for each in (weight, bias) if is_tensor(each)):
        return None
    rows, fill = source.less_fill(builder), _output_on_fill(builder, source.fill, weight, bias)
    if depth == 1 and outputs == groups and taps > 1:
        by_tap = builder.permute(builder.view(weight, (outputs, taps)), [1, 0])
        return _Padded(Convolution(rows, by_tap, fill, dilation).build(builder), count, fill)
    terms = [
        _by_group(
            builder,
            _delayed(builder, rows, (taps - 1 - tap) * dilation),
            builder.view(builder.take(weight, 2, [tap]), (outputs, depth)),
            groups,
        )
        for tap in range(taps)
    ]
    return _Padded(reduce(builder.add, terms if fill is None else [*terms, fill]), count, fill)


def _convolution(op: ir.Operation) -> Replacement:
    found = _padded(Builder(op), op.result)
    return [Builder(op).permute(found.rows, [0, 2, 1])] if found and found.count == 0 else None


def _shift(op: ir.Operation) -> Replacement:
    pieces, builder = items_of(op.operands[0]), Builder(op)
    cut = produced_by(pieces[-1], "aten.slice.Tensor")
    if (
        len(pieces) != 2
        or cut is None
        or literal(op.operands[1]) not in (1, -2)
        or not is_constant(pieces[0])
    ):
        return None
    result, (axis, start, end, step) = type_of(op.result), map(literal, cut.operands[1:])
    if result != TensorType((1, DYNAMIC, result.shape[-1])) or type_of(pieces[0]) != result.with_size(1, 1):
        return None
    if (
        axis not in (1, -2)
        or start not in (0, None)
        or (end, step) != (-1, 1)
        or cut.result.type != op.result.type
    ):
        return None
    rows = _Padded(cut.operands[0], 1, pieces[0]).less_fill(builder)
    return [builder.add(_delayed(builder, rows, 1), pieces[0])]


def _constant_zeros(op: ir.Operation) -> Replacement:
    """`new_zeros` takes only its type from its operand."""
    result = type_of(op.result)
    if result.dynamic_axes or result.dtype != "f32":
        return None
    return [Builder(op).aten("zeros", result, result.shape, None, None, None, None)]


PATTERNS: dict[str, Pattern] = {
    "aten.cat": _shift,
    "aten.conv1d": _convolution,
    "aten.new_zeros": _constant_zeros,
}
