"""CRC-32 finds damage at gigabytes a second. It is no defence against someone who means it."""

import time
from functools import lru_cache
from pathlib import Path

from kvpass.artifact.huge_pages import mapped_blocks

try:
    from zlib_ng.zlib_ng import crc32  # four times as fast, and every load waits for it
except ModuleNotFoundError:  # a host that only runs artifacts may do without
    from zlib import crc32

_CLOCK_STEP_NS = 2 * 10**9  # the coarsest that a file system keeps its times


def checksum_of(data: bytes) -> str:
    return f"{crc32(data):08x}"


def _read_through(path: Path) -> str:
    """In long blocks, during which other threads have the interpreter."""
    total = 0
    with path.open("rb", buffering=0) as file:
        for block in mapped_blocks(file, path.stat().st_size):
            total = crc32(block, total)
    return f"{total:08x}"


@lru_cache(maxsize=64)
def _remembered(path: Path, *state: int) -> str:
    return _read_through(path)


def file_checksum(path: Path) -> str:
    """Finding an export and then loading it reads its weights once, not twice."""
    status = path.stat()
    if time.time_ns() - status.st_ctime_ns < _CLOCK_STEP_NS:  # another change might get the same time
        return _read_through(path)
    return _remembered(path, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
