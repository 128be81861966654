"""The first GPU, through the driver's own interface, for timing single kernels."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cached_property
from typing import Any

import numpy as np

_MULTIPROCESSORS, _MEMORY_KILOHERTZ, _BUS_BITS = 16, 36, 37  # a device's attributes
_MAX_DYNAMIC_SHARED = 8  # a function's


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class Card:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)
        self._call("cuCtxSetCurrent", self._made("cuDevicePrimaryCtxRetain", 0))
        self._stream = self._made("cuStreamCreate", 0)

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._driver, name)(*arguments):
            self._driver.cuGetErrorString(code, byref(text := ctypes.c_char_p()))
            raise RuntimeError(f"{name}: {(text.value or b'').decode()} ({code})")

    def _made(self, name: str, *arguments: Any) -> c_void_p:
        self._call(name, byref(handle := c_void_p()), *arguments)
        return handle

    def _attribute(self, number: int) -> int:
        """0 if the driver does not tell it."""
        self._driver.cuDeviceGetAttribute(byref(value := c_int()), number, 0)
        return value.value

    @property
    def description(self) -> dict[str, Any]:
        self._call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), 0)
        self._call("cuDriverGetVersion", byref(version := c_int()))
        sizes = {"multiprocessors": self._attribute(_MULTIPROCESSORS), "GB/s": self.bandwidth / 1e9}
        return {"model": name.value.decode(), "driver": version.value} | sizes

    @cached_property
    def bandwidth(self) -> float:
        return 2e3 * self._attribute(_MEMORY_KILOHERTZ) * self._attribute(_BUS_BITS) / 8

    def rates(self, read_bytes: float, operations: float, seconds: float) -> dict[str, float]:
        share = {"of the bandwidth": read_bytes / seconds / self.bandwidth} if self.bandwidth else {}
        in_memory = {"GB/s": read_bytes / seconds / 1e9} | share if read_bytes else {}
        return in_memory | ({"TFLOP/s": operations / seconds / 1e12} if operations else {})

    def load(self, ptx: bytes, shared_bytes: int) -> c_void_p:
        function = self._made("cuModuleGetFunction", self._made("cuModuleLoadData", ptx), b"kernel")
        self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared_bytes)
        return function

    @contextmanager
    def holding(self, data: np.ndarray) -> Iterator[c_void_p]:
        address = self._made("cuMemAlloc_v2", c_size_t(data.nbytes))
        try:
            self.write(address, data)
            yield address
        finally:
            self._driver.cuMemFree_v2(address)

    def write(self, address: c_void_p, data: np.ndarray) -> None:
        self._call("cuMemcpyHtoD_v2", address, c_void_p(data.ctypes.data), c_size_t(data.nbytes))
        self._call("cuCtxSynchronize")

    def read(self, address: c_void_p, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        self._call("cuMemcpyDtoH_v2", c_void_p(data.ctypes.data), address, c_size_t(size))
        return data

    @contextmanager
    def graph(self, launches: Sequence[tuple[c_void_p, dict[str, Any], Sequence[Any]]]) -> Iterator[c_void_p]:
        """One after another. Each is a function, its sizes and its arguments."""
        with ExitStack() as stack:
            graph, last = self._made("cuGraphCreate", 0), None
            stack.callback(self._driver.cuGraphDestroy, graph)
            for function, sizes, arguments in launches:
                pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
                shape = tuple(sizes["grid"]), (sizes["threads"], 1, 1), sizes["shared_bytes"]
                node = _KernelNode(function, *shape, ctypes.addressof(pointers))
                after = (byref(last), c_size_t(1)) if last else (None, c_size_t(0))
                last = self._made("cuGraphAddKernelNode", graph, *after, byref(node))
            ready = self._made("cuGraphInstantiate_v2", graph, None, None, c_size_t(0))
            stack.callback(self._driver.cuGraphExecDestroy, ready)
            yield ready

    def run(self, graph: c_void_p, times: int) -> None:
        for _ in range(times):
            self._call("cuGraphLaunch", graph, self._stream)
        self._call("cuStreamSynchronize", self._stream)
