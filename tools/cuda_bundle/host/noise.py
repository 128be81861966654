"""Random bytes for buffers of each type."""

import functools
from collections.abc import Iterator

import numpy as np

_BLOCK_ELEMENTS = 2**22


@functools.cache
def _block(kind: str) -> np.ndarray:
    """Quantised words are small f16s, so that those which are read as scales keep the model finite."""
    normal = np.random.default_rng(0).standard_normal(_BLOCK_ELEMENTS, np.float32)
    if kind == "bf16":
        return ((normal / 64).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return (
        normal if kind == "f32" else (normal if kind == "f16" else normal / 4096).astype(np.float16)
    ).view(np.uint8)


def random_blocks(kind: str, size: int) -> Iterator[np.ndarray]:
    """One block over and over, which is far quicker than drawing them all."""
    block = _block(kind)
    return (block[: size - at] for at in range(0, size, len(block)))


def random_bytes(kind: str, size: int) -> np.ndarray:
    return np.concatenate(list(random_blocks(kind, size)))
