"""Checksums find damage at gigabytes a second. They are no defence against tampering."""

import time
from functools import lru_cache
from pathlib import Path
from zlib import crc32

import numpy as np

from kvpass.artifact.huge_pages import mapped_blocks

# Marks a CRC-32 of each page's sum, and not of its bytes. Every load waits for the weights' checksum, and
# sums go as fast as memory does, which is four times zlib's speed.
BY_PAGES = "pages-"

_PAGE_WORDS = 512
_CLOCK_STEP_NS = 2 * 10**9  # the coarsest that a file system keeps its times


def checksum_of(data: bytes) -> str:
    return f"{crc32(data):08x}"


def _compute(path: Path, by_pages: bool) -> str:
    """In large blocks, during which the GIL is released."""
    total = 0
    with path.open("rb", buffering=0) as file:
        for block in mapped_blocks(file, path.stat().st_size):
            pages = len(block) // (8 * _PAGE_WORDS) if by_pages else 0
            sums = np.frombuffer(block, "<u8", pages * _PAGE_WORDS).reshape(pages, _PAGE_WORDS).sum(1)
            total = crc32(memoryview(block)[8 * _PAGE_WORDS * pages :], crc32(sums.data, total))
    return f"{BY_PAGES * by_pages}{total:08x}"


@lru_cache(maxsize=64)
def _cached(path: Path, by_pages: bool, *state: int) -> str:
    return _compute(path, by_pages)


def file_checksum(path: Path, by_pages: bool) -> str:
    """Cached, so that finding an export and then loading it read the weights only once."""
    status = path.stat()
    if time.time_ns() - status.st_ctime_ns < _CLOCK_STEP_NS:  # another change might get the same time
        return _compute(path, by_pages)
    return _cached(path, by_pages, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
