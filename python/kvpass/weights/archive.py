"""Writes an IREE parameter archive, one tensor at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from kvpass.artifact.huge_pages import mapped_blocks
from kvpass.artifact.iree_runtime import rt


class ArchiveWriter:
    """IREE lays the file out from the sizes alone; each tensor is then written into its place."""

    def __init__(self, path: Path, sizes: Mapping[str, int]) -> None:
        zeros = np.zeros(max(sizes.values(), default=0), np.uint8)  # never written, so it takes no memory
        index = rt.ParameterIndex()
        for key, size in sizes.items():
            index.add_buffer(key, zeros[:size])
        path.touch()  # IREE would create it unreadable to other users
        written = index.create_archive_file(str(path))
        self._offsets = {key: entry.file_storage[1] for key, entry in written.items()}
        self._sizes = sizes
        self._file = path.open("r+b")
        self._cache_in_huge_pages(path.stat().st_size)

    def _cache_in_huge_pages(self, size: int) -> None:
        """Drops IREE's zeros from the page cache. They are in small pages, which tensors would inherit."""
        self._file.truncate(
            min((self._offsets[key] for key, each in self._sizes.items() if each), default=size)
        )
        self._file.truncate(size)
        for _ in mapped_blocks(self._file, size):
            pass

    def write(self, key: str, data: memoryview) -> None:
        assert data.nbytes == self._sizes[key], key
        self._file.seek(self._offsets[key])
        self._file.write(data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
