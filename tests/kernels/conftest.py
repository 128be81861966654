import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.targets.cpu.target import ARCHITECTURES
from kvpass.targets.kernels import abi
from kvpass.targets.kernels.abi import EXPERT_LINEAR, LINEAR, PACK_INPUTS, WORK, packed_row_bytes
from support.arm import CROSS_COMPILER, EMULATOR, require_emulator
from support.buffers import fenced
from support.sanitizers import IS_SANITIZED

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / ("sanitized" if IS_SANITIZED else "test")
ARM = ["neon", "neondot", "neoni8mm"]
NATIVE = {"x86_64": ["avx2", "avx512", "avx512vnni"], "aarch64": ARM}.get(host_machine(), [])
EMULATED = (
    []
    if IS_SANITIZED or "neon" in NATIVE
    else [pytest.param(f"emulated {each}", marks=pytest.mark.full) for each in ARM]
)
SIMULATED_X86 = ["simulated avx512vnni", pytest.param("simulated avx512", marks=pytest.mark.full)]
SIMULATED = Path(__file__).with_name("simulated")
SANITIZING = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * IS_SANITIZED
_WORKGROUP, _MAX_WORDS = list(WORK.members).index("workgroup"), 64


def _build(folder, name, *options):
    for arguments in (
        ["-S", ROOT, "-B", folder, "-DKVPASS_TESTING=ON", f"-DPython_EXECUTABLE={sys.executable}", *options],
        ["--build", folder, "--target", name],
    ):
        subprocess.run(
            ["cmake", *arguments], check=True, capture_output=True, env=os.environ | {"LD_PRELOAD": ""}
        )
    return folder / "lib" / f"lib{name}.so"


def _native(name):
    if missing := set(ARCHITECTURES[name].features) - host_cpu_features():
        pytest.skip(f"this CPU lacks {', '.join(sorted(missing))}")
    sanitizing = ["-DKVPASS_SANITIZE=ON", "-DCMAKE_C_COMPILER=gcc"] * IS_SANITIZED
    return _loaded(_build(BUILD, name, *sanitizing))


def _simulated(arch, folder):
    """AVX-512 for any CPU: the compiler divides the vectors, and a header stands in for the intrinsics."""
    library = folder / "libsimulated.so"
    sources = sorted(each for each in (ROOT / "lib").glob("*.c") if each.stem not in ("probes", "pack_bf12"))
    subprocess.run(
        [sys.executable, ROOT / "lib" / "abi_header.py", abi.__file__, folder / "abi.h"], check=True
    )
    options = ["-Og", "-w", "-shared", "-fPIC", "-DKVPASS_AVX512", f"-I{SIMULATED}", f"-I{folder}"]
    options += ["-DKVPASS_VNNI"] * arch.endswith("vnni")
    subprocess.run(
        ["gcc" if IS_SANITIZED else "cc", *options, *SANITIZING, *sources, "-lm", "-o", library],
        check=True,
        env=os.environ | {"LD_PRELOAD": ""},
    )
    return _loaded(library)


def _loaded(path):
    library = ctypes.CDLL(str(path))

    def call(function, words, arrays, workgroups):
        for place, array in arrays.items():
            words[place] = array.ctypes.data
        for words[_WORKGROUP] in reversed(range(workgroups)):
            getattr(library, function)((ctypes.c_int64 * len(words))(*words))

    return call


def _emulated(request, arch, folder):
    require_emulator()
    cross = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_C_COMPILER={CROSS_COMPILER}",
    ]
    library = _build(folder, arch, *cross)
    subprocess.run(
        [CROSS_COMPILER, "-O1", Path(__file__).with_name("emulated.c"), "-o", folder / "run"], check=True
    )
    process = subprocess.Popen(
        [*EMULATOR, folder / "run", library], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    request.addfinalizer(process.communicate)

    def call(function, words, arrays, workgroups):
        sizes = [arrays[place].nbytes if place in arrays else 0 for place in range(_MAX_WORDS)]
        words = (words + [0] * _MAX_WORDS)[:_MAX_WORDS]
        words[_WORKGROUP], arrays = workgroups, list(arrays.values())
        head = struct.pack(f"<32s{2 * _MAX_WORDS}q", function.encode(), *words, *sizes)
        process.stdin.writelines([head, *(each.data for each in arrays)])
        process.stdin.flush()
        for each in arrays:
            assert process.stdout.readinto(each.data) == each.nbytes, "the kernel crashed"

    return call


@pytest.fixture(scope="session", params=["portable", *NATIVE, *SIMULATED_X86, *EMULATED])
def run_kernel(request, tmp_path_factory):
    """Calls a kernel of one instruction set once for each workgroup, last first, after packing its inputs."""
    way, _, arch = request.param.rpartition(" ")
    if way == "emulated":
        call = _emulated(request, arch, tmp_path_factory.mktemp(arch))
    elif way == "simulated":
        call = _simulated(arch, tmp_path_factory.mktemp(arch))
    else:
        call = _native(arch)

    def run(kernel, buffers, constants, tokens, workgroups):
        if kernel in (LINEAR, EXPERT_LINEAR):
            size = tokens * constants.get("choices", 1) * packed_row_bytes(constants)
            buffers = buffers | {
                "packed_inputs": fenced(torch.full((size,), -1, dtype=torch.int8)) if tokens > 1 else None
            }
            read = ["input", "norm_weights", "experts", "packed_inputs", *["weight"] * constants["has_order"]]
            run(PACK_INPUTS, {name: buffers.get(name) for name in read}, constants, tokens, workgroups)
        words = kernel.constant_words(constants) | {"tokens": tokens, "workgroups": workgroups}
        arrays = {place: buffers[name] for place, name in enumerate(words) if buffers.get(name) is not None}
        assert all(isinstance(each, np.ndarray) and each.flags.c_contiguous for each in arrays.values())
        call(kernel.function, list(words.values()), arrays, workgroups)

    run.is_emulated, run.target = way == "emulated", ARCHITECTURES[arch]
    run.arithmetic = run.target.fastest_arithmetic
    return run
