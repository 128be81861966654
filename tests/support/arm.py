"""Arm code on another host: Debian's gcc-aarch64-linux-gnu builds it, and qemu-user runs it."""

import shutil

import pytest

CROSS_COMPILER = "aarch64-linux-gnu-gcc"
EMULATOR = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def require_emulator():
    if missing := [name for name in (CROSS_COMPILER, EMULATOR[0]) if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is not installed")
