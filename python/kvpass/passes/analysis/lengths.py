"""The values of a function that depend only on the number of tokens."""

from typing import Any

from iree.compiler import ir

from kvpass.ir.graph import ancestors, literal, name_of, ops_in, producer
from kvpass.ir.lazy_torch import torch
from kvpass.ir.signature import find_argument
from kvpass.ir.tensors import DYNAMIC, shape_of, type_of

_FILLED_ALIKE = {"aten.zeros_like": 0, "aten.ones_like": 1}


def is_size(op: ir.Operation) -> bool:
    return name_of(op) == "aten.size.int"


def _needs_inputs(value: ir.Value) -> bool:
    ops = ancestors([value], stop=is_size)
    return producer(value) is None or any(
        producer(operand) is None for op in ops if not is_size(op) for operand in op.operands
    )


def known_at(function: ir.Operation, length: int) -> dict[ir.Value, Any]:
    """Values for `evaluate` at that length: the positions, and the sizes and fills of activations."""
    known: dict[ir.Value, Any] = {}
    if (positions := find_argument(function, "positions")) is not None:
        known[positions] = torch.arange(length).reshape(shape_of(positions))
    for op in ops_in(function, "aten.size.int"):
        if _needs_inputs(op.operands[0]):
            size = shape_of(op.operands[0])[literal(op.operands[1])]
            known[op.result] = length if size == DYNAMIC else size
    for op in ops_in(function, *_FILLED_ALIKE):
        fill = _FILLED_ALIKE[name_of(op)]
        if type_of(op.result).dynamic_axes and _needs_inputs(op.operands[0]):
            shape = [length if size == DYNAMIC else size for size in shape_of(op.result)]
            known[op.result] = torch.tensor(fill).expand(shape)
    return known
