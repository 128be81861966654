"""What IREE's CUDA driver leaves to its caller: finding NVIDIA's library, and choosing the context."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from kvpass.artifact.iree_runtime import rt
from kvpass.errors import KVPassError
from kvpass.runtime.device.library_alias import load_with_alias

_MEMORY_POOLS_SUPPORTED = 115
_flags_lock = threading.Lock()


def _library() -> ctypes.CDLL:
    return load_with_alias("libcuda.so.1", "libcuda.so")


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_library(), name)(*arguments):
        raise KVPassError(f"NVIDIA's driver failed in {name}, with error {code}")


def create_driver(*, with_graphs: bool = False) -> Any:
    """With graphs, each command buffer that binds its buffers directly becomes a CUDA graph."""
    _library()
    with _flags_lock:
        rt.parse_flags(f"--cuda_use_streams={'false' if with_graphs else 'true'}")
        return rt.create_hal_driver("cuda")


class Context:
    """IREE makes a card's context current once, on the thread that opens it. Make this right after."""

    def __init__(self) -> None:
        self._handle, self._card = ctypes.c_void_p(), ctypes.c_int()
        _call("cuCtxGetCurrent", ctypes.byref(self._handle))
        _call("cuCtxGetDevice", ctypes.byref(self._card))

    def make_current(self) -> None:
        _call("cuCtxSetCurrent", self._handle)

    def check_pools(self) -> None:
        """Only memory from a pool lands on its own card, whichever context is current."""
        _call(
            "cuDeviceGetAttribute", ctypes.byref(has := ctypes.c_int()), _MEMORY_POOLS_SUPPORTED, self._card
        )
        if not has.value:
            raise KVPassError(
                f"cuda://{self._card.value} has no memory pools, so it needs a process of its own; "
                "export with --distributed"
            )


def context_module(contexts: Sequence[Context]) -> Any:
    """What a module for several cards imports; see the pass `select-contexts`."""
    module = rt.PyModuleInterface("cuda_contexts", lambda interface: None)
    module.export("select", "0i_v", lambda state, device: contexts[device].make_current())
    return module.create()
