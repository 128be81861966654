"""Whether this process is one of an MPI job's. Every load asks, so this imports nothing of MPI."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpass.artifact.manifest import read_manifest
from kvpass.errors import KVPassError

_SET_BY_LAUNCHERS = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_MAKE_IREE_LOAD_MPI = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPIEXEC_HOSTNAME")


def is_launched() -> bool:
    return any(name in os.environ for name in _SET_BY_LAUNCHERS)


@contextmanager
def launcher_hidden() -> Iterator[None]:
    """While devices are made: under a launcher IREE would load MPI, and it knows only Open MPI."""
    hidden = {name: os.environ.pop(name) for name in _MAKE_IREE_LOAD_MPI if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def follow_unless_first(folder: Path) -> None:
    """For a distributed artifact, only rank 0 returns. The others do as it says, and exit when it does."""
    is_distributed = False
    if is_launched():
        with suppress(KVPassError):  # the load will report it
            is_distributed = read_manifest(folder).is_distributed
    if is_distributed:
        from kvpass.runtime.device.follower import follow
        from kvpass.runtime.device.job import join_job

        if (job := join_job(folder)).rank:
            with launcher_hidden():
                follow(job)
