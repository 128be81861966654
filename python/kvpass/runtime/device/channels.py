"""A GPU rank's card, and what IREE needs of the job to open a channel on NCCL or RCCL."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from kvpass.errors import KVPassError
from kvpass.runtime.device.job import Job
from kvpass.runtime.device.library_alias import load_with_alias
from kvpass.runtime.device.plugin import native_library

_VISIBLE_CARDS = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "hip": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
}
_COLLECTIVES = {"cuda": ("libnccl.so.2", "libnccl.so"), "hip": ("librccl.so.1", "librccl.so")}
_Broadcast = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)


def card_of(job: Job, target: str, uris: Sequence[str]) -> str:
    """A host's ranks take its cards in order, unless the launcher shows each only its own."""
    if uris and len(uris) != job.size:
        raise KVPassError(f"the artifact is for {job.size} ranks, so give --device for each, not {len(uris)}")
    if uris:
        return uris[job.rank]
    shown = [os.environ.get(name, "") for name in _VISIBLE_CARDS.get(target, ())]
    has_one = any(each and "," not in each for each in shown)
    return f"{target}://{0 if has_one else job.on_this_host.index(job.rank)}"


@cache
def _provide(job: Job) -> tuple[Any, Any]:
    """Loads lib/channels.c. What it returns must stay alive."""

    def broadcast(address: int, count: int) -> int:
        try:
            if job.rank:
                ctypes.memmove(address, bytes(job.receive(0)).ljust(count), count)
            else:
                job.send(job.peers, ctypes.string_at(address, count))
        except BaseException:  # it cannot unwind through IREE
            return 1
        return 0

    library, callback = ctypes.CDLL(native_library("channels.so")), _Broadcast(broadcast)
    library.kvpass_use_job(job.rank, job.size, callback)
    return library, callback


@contextmanager
def with_channels(job: Job, target: str) -> Iterator[None]:
    """The devices that are opened in the block can join the job's default channel."""
    _provide(job)
    with suppress(KeyError, OSError):  # IREE then says what is missing
        load_with_alias(*_COLLECTIVES[target])
    os.environ["PMI_SIZE"] = str(job.size)  # IREE's sign to look for MPI
    try:
        yield
    finally:
        del os.environ["PMI_SIZE"]
