"""The one mechanism for heads: "these indices along this axis", pushed up the graph into the weights.

Copying KV heads selects [0, 0, 1, 1]; a device's shard selects [2, 3]. Where a selection cannot pass an op,
it stays on that op's result, which is still right.
"""

from collections.abc import Container, Sequence
from itertools import groupby

import numpy as np
from iree.compiler import ir

from kvpass.ir.attention import ATTENTION
from kvpass.ir.axes import POINTWISE, Axes, operand_axes
from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import describe
from kvpass.ir.experts import PROJECTIONS, is_head_projection, is_projected, project_like
from kvpass.ir.graph import (
    ancestors,
    items_of,
    literal,
    name_of,
    produced_by,
    producer,
    tensor_operands,
    users,
)
from kvpass.ir.index_maps import VIEWS, is_row_per_token, keeps_tokens_apart, move, numbered, origin, origins
from kvpass.ir.parameters import is_constant
from kvpass.ir.recurrent import RECURRENT
from kvpass.ir.tensors import DYNAMIC, TensorType, is_tensor, shape_of, type_of
from kvpass.planning.shares import split_among

Indices = tuple[int, ...]


class Selector:
    """Builds selections before one op. With `devices`, their projections are divided by `split_among`.

    A selection of everything is no change, but it is still pushed through the values in `unshared`.
    """

    def __init__(
        self,
        before: ir.Operation,
        devices: Sequence[int | None] = (None,),
        unshared: Container[ir.Value] = (),
    ) -> None:
        self._before, self._unshared = before, unshared
        self._devices = devices
        self._done: dict[tuple[ir.Value, int, Indices], ir.Value] = {}
        self.obstacles: set[str] = set()  # the ops that a selection could not pass

    def select(self, value: ir.Value, axis: int, indices: Sequence[int]) -> ir.Value:
        key = (value, axis % type_of(value).rank, tuple(map(int, indices)))
        if key not in self._done:
            self._done[key] = self._select(*key)
        return self._done[key]

    def _builder(self, like: ir.Operation | None, device: int | None = None) -> Builder:
        builder = Builder(self._before)
        builder.location, builder.device = (like or self._before).location, device
        return builder

    def _select(self, value: ir.Value, axis: int, indices: Indices) -> ir.Value:
        op = producer(value)
        # Even all of a projection's columns are worth selecting if that divides them among devices.
        is_whole = indices == tuple(range(shape_of(value)[axis]))
        if is_whole and len(self._devices) == 1 and value not in self._unshared:
            return value
        if op is not None and not is_constant(value):
            for rule in (
                self._of_projection,
                self._of_head_projection,
                self._of_whole_heads,
                self._of_cat,
                self._of_view,
                self._of_operands,
                self._of_slice,
                self._of_moved_row,
            ):
                if (selected := rule(op, axis, indices)) is not None:
                    return selected
            if len(indices) != shape_of(value)[axis] and name_of(op) not in (ATTENTION, *RECURRENT):
                self.obstacles.add(f"{name_of(op)} at {describe(op.location)}")
        return self._builder(op).take(value, axis, indices)

    def _of_projection(self, op: ir.Operation, axis: int, indices: Indices) -> ir.Value | None:
        if name_of(op) not in PROJECTIONS or axis != type_of(op.result).rank - 1:
            return None
        source, weight, bias = op.operands[:3]
        plain, pieces = self._builder(op), []
        for device, run in split_among(len(indices), self._devices).items():
            rows = indices[run.start : run.stop]
            own_bias = plain.take(bias, -1, rows) if is_tensor(bias) else None
            own_weight = plain.take(weight, -2, rows)
            pieces.append(project_like(self._builder(op, device), op, source, own_weight, own_bias))
        return plain.cat(pieces, axis)

    def _of_head_projection(self, op: ir.Operation, axis: int, indices: Indices) -> ir.Value | None:
        if axis != 1 or not is_head_projection(op):
            return None
        pieces = []
        for device, run in split_among(len(indices), self._devices).items():
            heads, own = indices[run.start : run.stop], Selector(self._before, [device])
            operands = own.select(op.operands[0], 1, heads), own.select(op.operands[1], 0, heads)
            result = type_of(op.result).with_size(1, len(heads))
            pieces.append(self._builder(op, device).aten("matmul", result, *operands))
            self.obstacles |= own.obstacles
        return self._builder(op).cat(pieces, axis)

    def _of_whole_heads(self, op: ir.Operation, axis: int, indices: Indices) -> ir.Value | None:
        is_part = any(_is_part_of_heads(value) for value, _ in origins(op.results[0]))
        # A single head looks like a row, but its columns are not to be copied through RoPE's tables.
        source = origin(op.results[0])[0]
        is_one_head = (
            produced_by(source, *POINTWISE) and shape_of(source)[-1:] == shape_of(op.results[0])[-1:]
        )
        return None if is_part or is_one_head else self._of_moved_row(op, axis, indices)

    def _of_moved_row(self, op: ir.Operation, axis: int, indices: Indices) -> ir.Value | None:
        """Heads cut out of a row in any order, as from a fused QKV, are a selection of the row's columns."""
        *steps, (source, columns) = origins(op.results[0])
        if not steps or not is_row_per_token(source):
            return None
        shape = type_of(op.result).with_size(axis, len(indices)).shape
        order = sorted(
            range(len(shape)), key=lambda each: (each > 0 or shape[0] != 1, shape[each] != DYNAMIC)
        )
        row = self.select(source, -1, columns.take(indices, axis).ravel().tolist())
        builder = self._builder(op)
        return builder.permute(builder.view(row, [shape[each] for each in order]), np.argsort(order).tolist())

    def _of_cat(self, op: ir.Operation, axis: int, indices: Indices) -> ir.Value | None:
        if name_of(op) != "aten.cat" or literal(op.operands[1]) % type_of(op.result).rank != axis:
            return None
        pieces = items_of(op.operands[0])
        starts = np.cumsum([0, *(shape_of(piece)[axis] for piece in pieces)])
        runs = groupby(indices, key=lambda index: np.searchsorted(starts, index, side="right") - 1)
        chosen = [self.select(pieces[at], axis, [index - starts[at] for index in run]) for at, run in runs]
        return self._builder(op).cat(chosen, axis)

    def _of_view(self, op: ir.Operation, axis: int, indices: Indices) -> ir.Value | None:
        """Applies if the same elements are a selection along one axis of the operand."""
        if name_of(op) not in VIEWS or (moved := move(op, before := numbered(op.operands[0]))) is None:
            return None
        wanted = moved.take(indices, axis).ravel()
        shape = type_of(op.result).with_size(axis, len(indices)).shape
        for inner, size in enumerate(before.shape):
            if shape_of(op.operands[0])[inner] == DYNAMIC or wanted.size * size % before.size:
                continue
            stride = int(np.prod(before.shape[inner + 1 :]))
            candidate = wanted[::stride][: wanted.size * size // before.size] // stride % size
            narrowed = type_of(op.operands[0]).with_size(inner, len(candidate)).shape
            if keeps_tokens_apart(narrowed, shape) and np.array_equal(
                before.take(candidate, inner).ravel(), wanted
            ):
                return self._builder(op).view(self.select(op.operands[0], inner, candidate), shape)
        return None

    def _of_operands(self, op: ir.Operation, axis: int, indices: Indices) -> ir.Value | None:
        axes = operand_axes(op, axis) if len(op.results) == 1 else None
        if axes is None or name_of(op) == "aten.expand" or _needs_whole_operand(op, axes):
            return None
        if name_of(op) in POINTWISE and shape_of(op.result)[axis] == 1:
            # Copies of a single head share RoPE's tables, as several heads would.
            pairs = zip(tensor_operands(op), axes, strict=True)
            axes = [own if is_projected(operand) else None for operand, own in pairs]
        if all(own is None for own in axes):
            return None
        selected = [
            operand if own is None else self.select(operand, own, indices)
            for operand, own in zip(tensor_operands(op), axes, strict=True)
        ]
        if selected == tensor_operands(op):
            return op.result
        return _rebuild(self._builder(op), op, selected, type_of(op.result).with_size(axis, len(indices)))

    def _of_slice(self, op: ir.Operation, axis: int, indices: Indices) -> ir.Value | None:
        name = name_of(op)
        if name not in ("aten.slice.Tensor", "aten.index_select"):
            return None
        shape = shape_of(op.operands[0])
        if literal(op.operands[1]) not in (axis, axis - len(shape)):
            return None
        line = np.arange(shape[axis]).reshape([-1 if each == axis else 1 for each in range(len(shape))])
        cut = move(op, line)
        return None if cut is None else self.select(op.operands[0], axis, cut.ravel()[list(indices)].tolist())


def _is_part_of_heads(value: ir.Value) -> bool:
    """True for RoPE's halves, which are cut from the selected heads and get no projections of their own."""
    op = produced_by(value, "aten.slice.Tensor")
    if op is None or shape_of(op.operands[0])[-1] == shape_of(value)[-1]:
        return False
    # A single head looks like a row, but RoPE also uses it whole.
    is_only_cut = all(name_of(user) == "aten.slice.Tensor" for user in users(op.operands[0]))
    return not (is_row_per_token(op.operands[0]) and is_only_cut)


def _needs_whole_operand(op: ir.Operation, axes: Axes) -> bool:
    """In x * rsqrt(mean(x^2)), selecting x for the product would compute x a second time."""
    if name_of(op) not in POINTWISE:
        return False
    pairs = list(zip(tensor_operands(op), axes, strict=True))
    selected = {producer(operand) for operand, own in pairs if own is not None}
    whole = [operand for operand, own in pairs if own is None]
    return not selected.isdisjoint(ancestors(whole, stop=lambda each: name_of(each) in PROJECTIONS))


def _rebuild(builder: Builder, op: ir.Operation, tensors: list[ir.Value], result: TensorType) -> ir.Value:
    """The same op on other tensor operands."""
    remaining, operands = iter(tensors), []
    for operand in op.operands:
        items = [next(remaining) if is_tensor(item) else item for item in items_of(operand)]
        is_list = items_of(operand) != [operand]
        operands.append(
            operand if items == items_of(operand) else builder.value(items if is_list else items[0])
        )
    attributes = {name: op.attributes[name] for name in op.attributes}
    return builder.create(op.name, [result.as_torch()], operands, attributes).result
