"""`kvpass.pack_bf12`: bf16 rows, [panels * PANEL, depth], exactly, in 12 bits. lib/bf12.h has the layout."""

from __future__ import annotations

import ctypes
from functools import cache
from importlib.resources import files

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.lazy_torch import torch
from kvpass.ir.tensors import TensorType, shape_of
from kvpass.quantisation.config import PANEL

PACK_BF12 = "kvpass.pack_bf12"

_HEADER_BYTES, _EXCEPTION_BYTES = 2 * PANEL, 8
# Weights for each exception: what room is made for, and the fewest at which the sparse loop still pays.
_USUAL_SPACING, _MIN_SPACING = 2048, 128


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(files("kvpass").joinpath("ir", "native", "pack_bf12.so")))


def _call(name: str, *words: int) -> int:
    return int(ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(words)))((name, _library()))(*words))


def count_exceptions(rows: torch.Tensor, group: int) -> int:
    """Counts the weights that 12 bits cannot hold. Returns -1 if any is not finite."""
    rows = rows.contiguous()
    return _call("kvpass_count_exceptions", rows.data_ptr(), *rows.shape, group)


def packed_words(rows: torch.Tensor, group: int, exceptions: int) -> int:
    """The size in int32. Room for exceptions doubles, so that like layers get one size and share kernels."""
    room = -(-rows.numel() // _USUAL_SPACING)
    while room < exceptions:
        room *= 2
    panels, group_bytes = len(rows) // PANEL, _HEADER_BYTES + group * PANEL * 12 // 8
    groups = panels * -(-rows.shape[1] // group)
    return (groups * group_bytes + (panels + 2) // 2 * 8 + room * _EXCEPTION_BYTES) // 4


def pack_bf12(rows: torch.Tensor, group: int, words: int) -> torch.Tensor:
    rows, packed = rows.contiguous(), torch.zeros(words, dtype=torch.int32)
    _call("kvpass_pack_bf12", rows.data_ptr(), len(rows) // PANEL, rows.shape[1], group, packed.data_ptr())
    return packed


def build_pack_bf12(builder: Builder, value: ir.Value, rows: torch.Tensor, group: int) -> ir.Value | None:
    """`rows` is the value's data. Returns None if 12 bits do not hold it, or save nothing."""
    exceptions = count_exceptions(rows, group)
    words = packed_words(rows, group, exceptions)
    if not 0 <= exceptions <= rows.numel() // _MIN_SPACING or 4 * words >= rows.nbytes:
        return None
    return builder.custom(PACK_BF12, [TensorType((words,), "si32")], [value], group=group).result


def run_pack_bf12(op: ir.Operation, rows: torch.Tensor) -> torch.Tensor:
    return pack_bf12(rows, op.attributes["group"].value, shape_of(op.result)[0])
