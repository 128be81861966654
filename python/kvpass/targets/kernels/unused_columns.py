"""Cuts a projection down to the columns that are used.

A fused projection's other columns have moved into the QKV projection, or belong to another device.
"""

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import erase_dead_ops, ops_in, users
from kvpass.ir.index_maps import is_row_per_token, move, numbered
from kvpass.ir.tensors import DYNAMIC, shape_of
from kvpass.targets.kernels.offload_linear import fits_kernel
from kvpass.targets.kernels.packing import biases_of, weight_of


def _cuts(value: ir.Value, columns: np.ndarray) -> list[tuple[ir.Value, np.ndarray]]:
    """The last values that are only moved from `value`, each with its columns."""
    moves = [(user, move(user, columns) if user.operands[0] == value else None) for user in users(value)]
    if any(moved is None for _, moved in moves):
        return [(value, columns)]
    return [cut for user, moved in moves if moved is not None for cut in _cuts(user.result, moved)]


def _narrow(linear: ir.Operation) -> None:
    cuts, builder = _cuts(linear.result, numbered(linear.result)), Builder(linear)
    places = {
        column: at
        for at, column in enumerate(dict.fromkeys(c for _, cut in cuts for c in cut.ravel().tolist()))
    }
    if len(places) == shape_of(linear.result)[-1]:
        return
    part = (linear, np.array(list(places)))
    biases = biases_of(builder, [part])
    row = builder.linear(linear.operands[0], weight_of(builder, part), biases[0] if biases else None)
    for value, columns in cuts:
        shape, builder = shape_of(value), Builder(value.owner.operation)
        order = sorted(
            range(len(shape)), key=lambda axis: (axis > 0 or shape[0] != 1, shape[axis] != DYNAMIC)
        )
        taken = builder.take(row, -1, [places[each] for each in columns.transpose(order).ravel().tolist()])
        by_token = builder.view(taken, [shape[axis] for axis in order])
        value.replace_all_uses_with(builder.permute(by_token, np.argsort(order).tolist()))


def drop_unused_columns(function: ir.Operation) -> None:
    erase_dead_ops(function)
    for linear in ops_in(function, "aten.linear"):
        if is_row_per_token(linear.result) and fits_kernel(linear):
            _narrow(linear)
