"""Whether this process is one of an MPI job's. Every command asks, so this imports little."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from kvpass.errors import KVPassError

log = logging.getLogger(__name__)

_SET_BY_LAUNCHERS = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_MAKE_IREE_LOAD_MPI = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPIEXEC_HOSTNAME")


def is_launched() -> bool:
    return any(name in os.environ for name in _SET_BY_LAUNCHERS)


def launched_rank() -> int:
    """As the launcher tells it, before MPI has started; 0 without one."""
    given = (os.environ.get(name, "") for name in _SET_BY_LAUNCHERS)
    return int(next(filter(str.isdecimal, given), 0))


@contextmanager
def launcher_hidden() -> Iterator[None]:
    """While devices are made: under a launcher IREE would load MPI, and it knows only Open MPI."""
    hidden = {name: os.environ.pop(name) for name in _MAKE_IREE_LOAD_MPI if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@cache
def _warn_of_copies(folder: Path) -> None:
    log.warning(
        "warning: each rank runs all of %s on its own; to divide it, export with --distributed", folder
    )


def follow_unless_first(folder: Path) -> None:
    """For a distributed artifact, only rank 0 returns. The others do as it says, and exit when it does."""
    is_distributed = False
    if is_launched():
        from kvpass.artifact.manifest import read_manifest

        with suppress(KVPassError):  # the load will report it
            is_distributed = read_manifest(folder).is_distributed
            if not is_distributed and launched_rank() == 1:  # once for the job
                _warn_of_copies(folder)
    if is_distributed:
        from kvpass.runtime.device.follower import follow
        from kvpass.runtime.device.job import join_job

        if (job := join_job(folder)).rank:
            with launcher_hidden():
                follow(job)
