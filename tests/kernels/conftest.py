import ctypes
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.targets.cpu.target import find_architecture
from support.arm import CROSS_COMPILER, EMULATOR, require_emulator
from support.sanitizers import IS_SANITIZED

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / ("sanitized" if IS_SANITIZED else "test")
NATIVE = {"x86_64": ["avx2", "avx512"], "aarch64": ["neon"]}.get(host_machine(), [])
EMULATED = [] if IS_SANITIZED or "neon" in NATIVE else [pytest.param("emulated neon", marks=pytest.mark.full)]
SIMULATED = Path(__file__).with_name("simulated")
SANITIZING = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * IS_SANITIZED
_OFFSET = 64


def _build(folder, name, *options):
    for arguments in (
        ["-S", ROOT, "-B", folder, "-DKVPASS_TESTING=ON", *options],
        ["--build", folder, "--target", name],
    ):
        subprocess.run(
            ["cmake", *arguments], check=True, capture_output=True, env=os.environ | {"LD_PRELOAD": ""}
        )
    return folder / "lib" / f"lib{name}.so"


def _native(name):
    if missing := set(find_architecture(name).features) - host_cpu_features():
        pytest.skip(f"this CPU lacks {', '.join(sorted(missing))}")
    sanitizing = ["-DKVPASS_SANITIZE=ON", "-DCMAKE_C_COMPILER=gcc"] * IS_SANITIZED
    return _loaded(_build(BUILD, name, *sanitizing))


def _simulated_avx512(folder):
    """For any CPU: the compiler divides the vectors, and a header stands in for the intrinsics."""
    library, sources = folder / "libsimulated.so", sorted((ROOT / "lib").glob("*.c"))
    options = ["-Og", "-w", "-shared", "-fPIC", "-DKVPASS_AVX512", f"-I{SIMULATED}"]
    subprocess.run(
        ["gcc" if IS_SANITIZED else "cc", *options, *SANITIZING, *sources, "-lm", "-o", library],
        check=True,
        env=os.environ | {"LD_PRELOAD": ""},
    )
    return _loaded(library)


def _loaded(path):
    library = ctypes.CDLL(str(path))

    def call(function, arrays, tokens, workgroups, integers, floats):
        pointers = [
            word
            for each in arrays
            for word in ([0, 0] if each is None else [each.ctypes.data - _OFFSET, _OFFSET])
        ]
        for workgroup in reversed(range(workgroups)):
            words = map(ctypes.c_int64, [*pointers, tokens, workgroup, workgroups, *integers])
            getattr(library, function)(*words, *map(ctypes.c_float, floats))

    return call


def _emulated(request, folder):
    require_emulator()
    cross = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_C_COMPILER={CROSS_COMPILER}",
    ]
    library = _build(folder, "neon", *cross)
    subprocess.run(
        [CROSS_COMPILER, "-O1", Path(__file__).with_name("emulated.c"), "-o", folder / "run"], check=True
    )
    process = subprocess.Popen(
        [*EMULATOR, folder / "run", library], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    request.addfinalizer(process.communicate)

    def call(function, arrays, tokens, workgroups, integers, floats):
        arrays = [np.empty(0, np.uint8) if each is None else each for each in arrays]
        words = [
            *(word for each in arrays for word in (each.nbytes, 0)),
            tokens,
            workgroups,
            workgroups,
            *integers,
        ]
        head = struct.pack(
            "<32s57q3f", function.encode(), len(arrays), *(words + [0] * 56)[:56], *[*floats, 0, 0, 0][:3]
        )
        process.stdin.writelines([head, *(each.data for each in arrays)])
        process.stdin.flush()
        for each in arrays:
            assert process.stdout.readinto(each.data) == each.nbytes, "the kernel crashed"

    return call


@pytest.fixture(scope="session", params=["portable", *NATIVE, "simulated avx512", *EMULATED])
def run_kernel(request, tmp_path_factory):
    """Calls a kernel of one instruction set once for each workgroup, last first."""
    if request.param == "emulated neon":
        call = _emulated(request, tmp_path_factory.mktemp("neon"))
    elif request.param == "simulated avx512":
        call = _simulated_avx512(tmp_path_factory.mktemp("avx512"))
    else:
        call = _native(request.param)

    def run(kernel, buffers, constants, tokens, workgroups):
        arrays = [buffers.get(name) for name in kernel.buffers]
        assert all(
            each is None or (isinstance(each, np.ndarray) and each.flags.c_contiguous) for each in arrays
        )
        integers, floats = (
            [int(constants[name]) for name in kernel.integers],
            [constants[name] for name in kernel.floats],
        )
        call(kernel.name, arrays, tokens, workgroups, integers, floats)

    run.name = request.param
    return run
