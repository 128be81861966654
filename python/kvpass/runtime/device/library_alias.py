"""Lets IREE open a library by the unversioned name, which only a toolkit's packages install.

`dlopen` first looks among the loaded libraries for one whose SONAME is the name, and `dlsym` also searches
what a library depends on. So the alias is an empty library of that name, which depends on the real one.
"""

import ctypes
import os
import struct
import sys
from functools import cache
from pathlib import Path

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 1, 4, 5, 6, 10, 11, 14
_ET_DYN, _READ_WRITE = 3, 6
_HEADER, _SEGMENT, _TAG = struct.Struct("=16sHHIQQQIHHHHHH"), struct.Struct("=IIQQQQQQ"), struct.Struct("=qQ")
_NO_SYMBOLS, _EMPTY_HASH_TABLE = bytes(24), struct.pack("=4I", 1, 1, 0, 0)


def _empty_library(name: str, needed: str) -> bytes:
    """A 64-bit ELF file for the machine that Python was built for."""
    with Path("/proc/self/exe").open("rb") as python:
        identity, _, machine, _, _, _, _, flags, *_ = _HEADER.unpack(python.read(_HEADER.size))
    strings = f"\0{name}\0{needed}\0".encode()
    tags_at, tag_bytes = _HEADER.size + 3 * _SEGMENT.size, 8 * _TAG.size
    symbols_at = tags_at + tag_bytes
    hash_at = symbols_at + len(_NO_SYMBOLS)
    strings_at = hash_at + len(_EMPTY_HASH_TABLE)
    end = strings_at + len(strings)
    tags = {_DT_SONAME: 1, _DT_NEEDED: len(name) + 2, _DT_STRTAB: strings_at, _DT_STRSZ: len(strings)}
    tags |= {_DT_SYMTAB: symbols_at, _DT_SYMENT: len(_NO_SYMBOLS), _DT_HASH: hash_at, 0: 0}
    sizes = (_HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    return b"".join(
        [
            _HEADER.pack(identity, _ET_DYN, machine, 1, 0, _HEADER.size, 0, flags, *sizes),
            _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, 0, 0, end, end, os.sysconf("SC_PAGE_SIZE")),
            _SEGMENT.pack(_PT_DYNAMIC, _READ_WRITE, tags_at, tags_at, tags_at, tag_bytes, tag_bytes, 8),
            _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
            *(_TAG.pack(*each) for each in tags.items()),
            _NO_SYMBOLS + _EMPTY_HASH_TABLE + strings,
        ]
    )


@cache
def load_with_alias(versioned: str, name: str) -> ctypes.CDLL:
    """Raises OSError if there is no such library. After this, a toolkit's stub is never opened."""
    library = ctypes.CDLL(versioned)
    if sys.platform == "linux":
        file = os.memfd_create(name)  # left open: the loader also knows a library by its path
        os.write(file, _empty_library(name, versioned))
        ctypes.CDLL(f"/proc/self/fd/{file}")
    return library
