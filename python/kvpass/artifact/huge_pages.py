"""Brings a file into memory in huge pages, from which a decode step reads weights a few percent faster.

Linux fixes the size of a file's pages when it first caches them, and any later mapping shares those.
"""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

_BLOCK = 2**28
_POPULATE_READ = 22  # Linux's MADV_POPULATE_READ, which Python does not name


def mapped_blocks(file: BinaryIO, size: int) -> Iterator[mmap.mmap]:
    """Each is closed when the next is asked for."""
    for start in range(0, size, _BLOCK):
        length = min(_BLOCK, size - start)
        with mmap.mmap(file.fileno(), length, offset=start, access=mmap.ACCESS_READ) as block:
            with suppress(AttributeError, OSError):  # another system, or an older kernel
                block.madvise(mmap.MADV_HUGEPAGE)
                block.madvise(_POPULATE_READ)
            yield block
