"""The library of lib/exchange.c and lib/heartbeat.c, through which a rank's module calls MPI."""

import ctypes
from importlib.resources import files
from typing import Any

from kvpass.artifact.iree_runtime import rt
from kvpass.errors import KVPassError

_FUNCTIONS = ("MPI_Isend", "MPI_Irecv", "MPI_Iallreduce", "MPI_Test", "MPI_Abort")


def native_library(name: str) -> str:
    path = files("kvpass").joinpath("runtime", "native", name)
    if not path.is_file():
        raise KVPassError("this installation has no plugin for MPI; install kvpass again, on Linux")
    return str(path)


class Plugin:
    """Make it once, and before any device."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(path := native_library("exchange.so"))
        self._library.kvpass_failure.restype = ctypes.c_char_p
        rt.parse_flags(f"--executable_plugin={path}")

    def use(self, mpi: Any, exchanges: Any, beats: Any) -> None:
        """`mpi` is mpi4py's module, which is linked to whichever MPI it has found."""
        linked = ctypes.CDLL(mpi.__file__)
        words = [ctypes.cast(getattr(linked, name), ctypes.c_void_p).value for name in _FUNCTIONS]
        words.append(int(mpi.IN_PLACE))
        words += [each.handle for each in (mpi.BYTE, mpi.FLOAT, mpi.SUM, exchanges, beats)]
        self._library.kvpass_use_mpi((ctypes.c_void_p * len(words))(*words))

    def watch(self, peers: list[int], timeout: int) -> None:
        """The heartbeat, until all have left. After a failure it ends the job."""
        self._library.kvpass_watch((ctypes.c_int * len(peers))(*peers), len(peers), timeout)

    def leave(self) -> None:
        self._library.kvpass_leave()

    def fail(self, reason: str) -> None:
        """Fails the call that waits for another rank, and all later ones."""
        self._library.kvpass_fail(reason.encode(errors="replace"))

    @property
    def failure(self) -> str | None:
        reason: bytes | None = self._library.kvpass_failure()
        return None if reason is None else reason.decode(errors="replace")
