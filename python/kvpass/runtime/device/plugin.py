"""The plugin of lib/exchange.c, through which a rank's module calls MPI."""

import ctypes
from importlib.resources import files
from typing import Any

from kvpass.artifact.iree_runtime import rt
from kvpass.errors import KVPassError

_FUNCTIONS = ("MPI_Isend", "MPI_Irecv", "MPI_Iallreduce", "MPI_Test")


class Plugin:
    """Make it once, and before any device."""

    def __init__(self) -> None:
        path = files("kvpass").joinpath("runtime", "native", "exchange.so")
        if not path.is_file():
            raise KVPassError("this installation has no plugin for MPI; install kvpass again, on Linux")
        self._library = ctypes.CDLL(str(path))
        rt.parse_flags(f"--executable_plugin={path}")

    def use(self, mpi: Any, communicator: Any) -> None:
        """`mpi` is mpi4py's module, which is linked to whichever MPI it has found."""
        linked = ctypes.CDLL(mpi.__file__)
        words = [ctypes.cast(getattr(linked, name), ctypes.c_void_p).value for name in _FUNCTIONS]
        words += [int(mpi.IN_PLACE), *(each.handle for each in (mpi.BYTE, mpi.FLOAT, mpi.SUM, communicator))]
        self._library.kvpass_use_mpi((ctypes.c_void_p * len(words))(*words))

    def give_up(self) -> None:
        """Fails the call that waits for another rank, and all later ones."""
        self._library.kvpass_give_up()
