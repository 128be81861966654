import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.targets.cpu.architectures import find_architecture
from support.sanitizers import IS_SANITIZED

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / ("sanitized" if IS_SANITIZED else "test")
_OFFSET = 64


@pytest.fixture(
    scope="session", params=["portable", *(["avx2", "avx512"] if host_machine() == "x86_64" else [])]
)
def run_kernel(request):
    """Calls a kernel of one instruction set once for each workgroup, last first."""
    if missing := set(find_architecture(request.param).features) - host_cpu_features():
        pytest.skip(f"this CPU lacks {', '.join(sorted(missing))}")
    sanitizing = ["-DKVPASS_SANITIZE=ON", "-DCMAKE_C_COMPILER=gcc"] * IS_SANITIZED
    for arguments in (
        ["-S", ROOT, "-B", BUILD, "-DKVPASS_TESTING=ON", *sanitizing],
        ["--build", BUILD, "--target", request.param],
    ):
        subprocess.run(
            ["cmake", *arguments], check=True, capture_output=True, env=os.environ | {"LD_PRELOAD": ""}
        )
    library = ctypes.CDLL(str(BUILD / "lib" / f"lib{request.param}.so"))

    def run(kernel, buffers, constants, tokens, workgroups):
        pointers = []
        for name in kernel.buffers:
            array = buffers.get(name)
            assert array is None or (isinstance(array, np.ndarray) and array.flags.c_contiguous)
            pointers += [0, 0] if array is None else [array.ctypes.data - _OFFSET, _OFFSET]
        integers = [int(constants[name]) for name in kernel.integers]
        floats = [ctypes.c_float(constants[name]) for name in kernel.floats]
        for workgroup in reversed(range(workgroups)):
            getattr(library, kernel.name)(
                *map(ctypes.c_int64, [*pointers, tokens, workgroup, workgroups, *integers]), *floats
            )

    return run
