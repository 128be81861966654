"""The stand-in CUDA driver of tools/simulated_cuda, in this process."""

import ctypes
import functools
import os
import runpy
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

TOOL = Path(__file__).parents[2] / "tools/simulated-cuda"
_MAX_DYNAMIC_SHARED = 8


class CudaError(Exception):
    pass


@functools.cache
def driver():
    """From now on, this is what `libcuda.so.1` means in this process."""
    return ctypes.CDLL(runpy.run_path(TOOL.with_name("simulated_cuda") / "build.py")["build"]())


def call(name, *arguments):
    if code := getattr(driver(), name)(*arguments):
        error, text = ctypes.c_char_p(), ctypes.c_char_p()
        driver().cuGetErrorName(code, ctypes.byref(error))
        driver().cuGetErrorString(code, ctypes.byref(text))
        raise CudaError(f"{error.value.decode()}: {text.value.decode()}")


def made_by(name, *arguments):
    call(name, ctypes.byref(handle := ctypes.c_void_p()), *arguments)
    return handle


@contextmanager
def simulated(**settings):
    """The keywords are the tool's options: arch, cards, memory, ptx, backwards and log."""
    variables = {f"SIMULATED_CUDA_{key.upper()}": str(value) for key, value in settings.items()}
    try:
        with mock.patch.dict(os.environ, variables):
            call("cuInit", 0)
            yield
    finally:
        call("cuInit", 0)


def read_log(path):
    """Each line's first word and its fields. A launch's `kernel` and `copy` lines follow its own."""
    lines = [line.split() for line in Path(path).read_text().splitlines()]
    return [(name, dict(word.split("=", 1) for word in words if "=" in word)) for name, *words in lines]


def launch(ptx, name, grid, block, /, *arguments, shared=0, **settings):
    """Runs one kernel, and raises CudaError at a fault.

    An array becomes an allocation of just its size, and is copied back unless it is read-only. None is a null
    pointer, an int or a float has 32 bits, and a NumPy scalar, a structured one too, is passed as it is.
    """
    with simulated(**settings), ExitStack() as stack:
        call("cuCtxPushCurrent_v2", made_by("cuDevicePrimaryCtxRetain", 0))
        stack.callback(call, "cuDevicePrimaryCtxRelease_v2", 0)
        stack.callback(call, "cuCtxPopCurrent_v2", None)
        module = made_by("cuModuleLoadData", ptx.encode() if isinstance(ptx, str) else ptx)
        stack.callback(call, "cuModuleUnload", module)
        function = made_by("cuModuleGetFunction", module, name.encode())
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared)
        values, results = [], []
        for each in arguments:
            if isinstance(each, np.ndarray):
                assert each.flags.c_contiguous
                host, size = ctypes.c_void_p(each.ctypes.data), ctypes.c_size_t(each.nbytes)
                address = made_by("cuMemAlloc_v2", size)
                stack.callback(call, "cuMemFree_v2", address)
                call("cuMemcpyHtoD_v2", address, host, size)
                results += [(host, address, size)] if each.flags.writeable else []
                values.append(np.array(address.value, np.uint64))
            elif each is None:
                values.append(np.array(0, np.uint64))
            else:
                values.append(np.array(each, {int: np.int64, float: np.float32}.get(type(each))))
        pointers = (ctypes.c_void_p * len(values))(*(each.ctypes.data for each in values))
        sizes = [int(size) for each in (grid, block) for size in (*np.atleast_1d(each), 1, 1)[:3]]
        call("cuLaunchKernel", function, *sizes, shared, None, pointers, None)
        for each in results:
            call("cuMemcpyDtoH_v2", *each)
