"""Follows elements through ops that only move them, by running those ops on an array of indices.

Any chain of views, transposes and slices is handled alike, so a fused QKV needs no pattern of its own.
The token axis counts as one element; only ops that leave it whole are followed.
"""

import re
from collections.abc import Iterator
from math import prod

import numpy as np
from iree.compiler import ir

from kvpass.ir.graph import UNKNOWN, literal, name_of, produced_by, producer
from kvpass.ir.tensors import DYNAMIC, is_tensor, shape_of, type_of

VIEWS = ("aten.view", "aten.unsqueeze", "aten.squeeze.dim")
MOVES = (*VIEWS, "aten.permute", "aten.expand", "aten.slice.Tensor", "aten.select.int", "aten.index_select")
_RESOURCE_DTYPES = {
    "i1": "?",
    "ui8": "u1",
    "si32": "<i4",
    "si64": "<i8",
    "f16": "<f2",
    "f32": "<f4",
    "f64": "<f8",
}


def per_token(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(1 if size == DYNAMIC else size for size in shape)


def numbered(value: ir.Value) -> np.ndarray:
    """The elements of one token, numbered in memory order."""
    shape = per_token(shape_of(value))
    return np.arange(prod(shape)).reshape(shape)


def is_in_order(source: ir.Value, elements: np.ndarray) -> bool:
    return np.array_equal(elements.ravel(), numbered(source).ravel())


def keeps_tokens_apart(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Whether a view has the same elements on each side of the token axis before and after."""

    def sides(shape: tuple[int, ...]) -> tuple[int, int] | None:
        if shape.count(DYNAMIC) != 1:
            return None
        return prod(shape[: shape.index(DYNAMIC)]), prod(shape[shape.index(DYNAMIC) + 1 :])

    return DYNAMIC not in before or (sides(before) is not None and sides(before) == sides(after))


def dense_array(value: ir.Value) -> np.ndarray | None:
    op = produced_by(value, "vtensor.literal")
    if op is not None and isinstance(op.attributes["value"], ir.DenseElementsAttr):
        return np.array(op.attributes["value"]).reshape(shape_of(value))
    if op is None or (dtype := _RESOURCE_DTYPES.get(type_of(value).dtype)) is None:
        return None
    # The bindings cannot read a dense resource. But a detached op prints it in hex, after its alignment.
    alone = op.clone(False)
    blob = re.search(r'"0x[0-9A-F]{8}([0-9A-F]*)"', alone.get_asm())
    alone.erase()
    data = np.frombuffer(bytearray.fromhex(blob[1] if blob else ""), dtype)
    return data.reshape(shape_of(value)) if data.size == prod(shape_of(value)) else None


def move(op: ir.Operation, array: np.ndarray) -> np.ndarray | None:
    """Applies the op to an array shaped like one token of its operand. None unless it only moves data."""
    name = name_of(op)
    if name not in MOVES or not is_tensor(op.operands[0]) or not is_tensor(op.result):
        return None
    before, after = shape_of(op.operands[0]), shape_of(op.result)
    if before.count(DYNAMIC) != after.count(DYNAMIC):
        return None
    if name in VIEWS:
        return array.reshape(per_token(after)) if keeps_tokens_apart(before, after) else None
    if name == "aten.expand":
        return np.broadcast_to(array, per_token(after))
    arguments = [literal(operand) for operand in op.operands[1:]]
    if name == "aten.permute":
        return array.transpose(arguments[0])
    axis = arguments[0]
    if axis is UNKNOWN or before[axis] == DYNAMIC:
        return None
    if name == "aten.index_select":
        indices = dense_array(op.operands[2])
        return None if indices is None else array.take(indices, axis)
    if UNKNOWN in arguments:
        return None
    if name == "aten.select.int":
        return np.asarray(array.take(arguments[1], axis))
    return array.take(range(before[axis])[slice(*arguments[1:])], axis)


def origins(value: ir.Value) -> Iterator[tuple[ir.Value, np.ndarray]]:
    """Walks up through data movement, and yields each source with the map of `value`'s elements into it."""
    elements = numbered(value)
    while True:
        yield value, elements
        op = producer(value)
        if op is None or name_of(op) not in MOVES or (moved := move(op, numbered(op.operands[0]))) is None:
            return
        value, elements = op.operands[0], moved.ravel()[elements]


def origin(value: ir.Value) -> tuple[ir.Value, np.ndarray]:
    *_, last = origins(value)
    return last


def is_row_per_token(value: ir.Value) -> bool:
    """[1, ?, features] or the like, as a projection takes and gives."""
    tensor = type_of(value)
    return tensor.shape[-1:] != (DYNAMIC,) and [size for size in tensor.shape[:-1] if size != 1] == [DYNAMIC]
