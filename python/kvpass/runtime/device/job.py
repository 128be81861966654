"""This process as a rank of an MPI job: its messages, and the heartbeat that ends a job with a lost rank."""

import atexit
import ctypes
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kvpass.errors import KVPassError, one_line
from kvpass.runtime.device.plugin import Plugin

# In seconds.
_DEFAULT_TIMEOUT, _SHORTEST_TIMEOUT = 30, 3
_YIELD = 0.005  # a wait first yields its core for that long, and then sleeps between polls
_SHARE_ASLEEP, _LONGEST_SLEEP = 0.005, 0.002  # of the wait so far
_TIMEOUTS_TO_JOIN = 4


def _timeout() -> int:
    text = os.environ.get("KVPASS_RANK_TIMEOUT", str(_DEFAULT_TIMEOUT))
    if not (text.isdecimal() and _SHORTEST_TIMEOUT <= int(text) <= 10**6):
        raise KVPassError(
            f"KVPASS_RANK_TIMEOUT must be whole seconds, from {_SHORTEST_TIMEOUT} on, not {text!r:.40}"
        )
    return int(text)


def _stop_joining(seconds: float) -> None:
    reason = f"not every rank has joined after {seconds:g} s; check that each host has the artifact"
    print(f"kvpass: error: {reason}", file=sys.stderr, flush=True)
    os._exit(1)


def _start_mpi() -> Any:
    try:
        import mpi4py

        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise KVPassError(
            f"a distributed artifact needs MPI ({one_line(error)}); run: pip install 'kvpass[mpi]'"
        ) from error
    if not MPI.Is_initialized():  # through ctypes, which lets the timer's thread run meanwhile
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(
            None, None, MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())
        )
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise KVPassError("kvpass needs MPI_THREAD_MULTIPLE, which this MPI lacks or was started without")
    return MPI


class Job:
    """Rank 0 talks to every other rank, and they to it. No wait outlasts a failure."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # this rank's own name for the job's first artifact
        self.lock = threading.Lock()  # for one command at a time, whatever the model or the thread
        self._timeout, self._plugin, self._process = _timeout(), Plugin(), os.getpid()
        timer = threading.Timer(patience := self._timeout * _TIMEOUTS_TO_JOIN, _stop_joining, [patience])
        timer.start()
        try:
            self._mpi = _start_mpi()
            self._messages, beats, exchanges = (self._mpi.COMM_WORLD.Dup() for _ in range(3))
            self.rank: int = self._messages.rank
            self.size: int = self._messages.size
            host = self._mpi.Get_processor_name()
            self.on_this_host = self._ranks_with(host)
            self.on_these_cores = self._ranks_with((host, sorted(os.sched_getaffinity(0))))
        finally:
            timer.cancel()
        for each in (self._messages, beats, exchanges):
            each.Set_errhandler(self._mpi.ERRORS_RETURN)
        self._plugin.use(self._mpi, exchanges, beats)
        self.peers = [0] if self.rank else list(range(1, self.size))
        self.is_leaving = False
        self._heartbeat = threading.Thread(
            target=self._plugin.watch, args=(self.peers, self._timeout), name="kvpass-heartbeat", daemon=True
        )
        self._heartbeat.start()
        atexit.register(self._leave)

    def _ranks_with(self, place: object) -> list[int]:
        own, places = np.array([zlib.crc32(repr(place).encode())]), np.zeros(self.size, np.int64)
        self._messages.Allgather(own, places)
        return [rank for rank, each in enumerate(places) if each == own[0]]

    @property
    def failure(self) -> str | None:
        return self._plugin.failure

    def send(self, ranks: list[int], data: bytes) -> None:
        for request in [self._messages.Isend(data, rank) for rank in ranks]:
            self._wait(request.Test)

    def receive(self, rank: int) -> bytearray:
        status = self._mpi.Status()
        self._wait(lambda: self._messages.Iprobe(rank, status=status))
        self._wait(self._messages.Irecv(data := bytearray(status.Get_count()), rank).Test)
        return data

    def check(self) -> None:
        if failure := self.failure:
            raise KVPassError(failure)

    def fail(self, reason: str) -> None:
        """The ranks are out of step for good, so the heartbeat's thread will end the job."""
        self._plugin.fail(reason)

    def _wait(self, is_done: Callable[[], bool]) -> None:
        start = time.monotonic()
        while not self.failure and not is_done():
            if (waited := time.monotonic() - start) < _YIELD:
                os.sched_yield()
            else:
                time.sleep(min(waited * _SHARE_ASLEEP, _LONGEST_SLEEP))
        self.check()

    def _leave(self) -> None:
        """An empty message from rank 0 tells the others to exit."""
        if os.getpid() != self._process:
            return
        with self.lock:
            try:
                if self.rank == 0 and not self.failure:
                    self.send(self.peers, b"")
            finally:
                self.is_leaving = True
                self._plugin.leave()
                self._heartbeat.join()


_jobs: list[Job] = []


def join_job(folder: Path) -> Job:
    """A process joins once, and stays until it exits."""
    if not _jobs:
        _jobs.append(Job(folder))
    return _jobs[0]
