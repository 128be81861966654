"""Arrays for the kernels' tests."""

import ctypes
import mmap
from dataclasses import asdict

import numpy as np
import torch

from kvpass.ir.bf12 import count_exceptions, pack_bf12, packed_words
from kvpass.targets.kernels.abi import WEIGHT_ELEMENTS, Dot, WeightFormat
from kvpass.targets.kernels.packing import bf12_format
from support.sanitizers import IS_SANITIZED

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
LAYOUTS = DTYPES | {"bf12": torch.bfloat16}


def fenced(tensor):
    """The tensor's bytes, ending where an unreadable page begins, so that any overrun crashes."""
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    if IS_SANITIZED and data.size % mmap.PAGESIZE:  # it watches both ends; whole pages may be protected
        return data.copy()
    length = -(-data.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + length), mmap.PAGESIZE, 0) == 0
    memory[length - data.size : length] = data
    return memory[length - data.size : length]


def as_tensor(buffer, *shape, dtype=torch.float32):
    return torch.from_numpy(buffer).view(dtype).reshape(shape)


def unwritten(*shape, dtype=torch.float32):
    return fenced(torch.full(shape, torch.nan, dtype=dtype))


def packed_floats(matrices, layout, dot=Dot.F32):
    """The weight and its constants. Each matrix is one part, or a gate and an up projection."""
    panels = torch.cat([in_panels(list(parts)) for parts in matrices]).to(LAYOUTS[layout])
    depth = panels.shape[-1]
    if layout != "bf12":
        weight = panels.permute((0, 3, 2, 1) if layout == "bf16" else (0, 3, 1, 2))
        return fenced(weight), asdict(WeightFormat(WEIGHT_ELEMENTS[layout], 1, depth, dot=dot))
    rows, described = panels.reshape(-1, depth), bf12_format(depth, dot)
    words = packed_words(rows, described.group, count_exceptions(rows, described.group))
    return fenced(pack_bf12(rows, described.group, words)), asdict(described)


def in_panels(parts):
    """[panel][half][16][...]"""
    rows = 32 // len(parts)
    padded = [torch.cat([part, part.new_zeros(-len(part) % rows, *part.shape[1:])]) for part in parts]
    return torch.cat([part.reshape(-1, rows // 16, 16, *part.shape[1:]) for part in padded], 1)
