"""This process as a rank of an MPI job: its messages, and the heartbeat that ends a job with a lost rank."""

import atexit
import ctypes
import math
import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from kvpass.artifact.host import default_threads
from kvpass.errors import KVPassError, one_line
from kvpass.runtime.device.plugin import Plugin

# In seconds.
_DEFAULT_TIMEOUT, _SHORTEST_TIMEOUT = 30, 3
_BEAT_INTERVAL = 0.5
_GRACE = 2  # from a failure to the job's end, in which callers and clients get their errors
_YIELD, _SLEEP = 0.005, 0.001  # a wait first yields its core for that long, and then sleeps between looks
_TIMEOUTS_TO_JOIN = 4

_ALIVE, _LEAVING = range(2)
_MAKE_IREE_LOAD_MPI = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPIEXEC_HOSTNAME")  # and it knows only Open MPI


def _timeout() -> float:
    text = os.environ.get("KVPASS_RANK_TIMEOUT", str(_DEFAULT_TIMEOUT))
    if not (text.isdecimal() and _SHORTEST_TIMEOUT <= int(text) <= 10**6):
        raise KVPassError(
            f"KVPASS_RANK_TIMEOUT must be whole seconds, from {_SHORTEST_TIMEOUT} on, not {text!r:.40}"
        )
    return int(text)


def _say(reason: str) -> None:
    print(f"kvpass: error: {reason}", file=sys.stderr, flush=True)


def _stop_joining(seconds: float) -> None:
    _say(f"not every rank has joined after {seconds:g} s; check that each host has the artifact")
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
        self.failure: str | None = None
        self.turn = threading.Lock()  # for one command at a time, whatever the model or the thread
        self._timeout, self._plugin, self._process = _timeout(), Plugin(), os.getpid()
        timer = threading.Timer(patience := self._timeout * _TIMEOUTS_TO_JOIN, _stop_joining, [patience])
        timer.start()
        try:
            self._mpi = _start_mpi()
            self._messages, self._beats, exchanges = (self._mpi.COMM_WORLD.Dup() for _ in range(3))
            self.rank: int = self._messages.rank
            self.size: int = self._messages.size
            self.threads = max(default_threads() // self._ranks_on_these_cores(), 1)
        finally:
            timer.cancel()
        for each in (self._messages, self._beats, exchanges):
            each.Set_errhandler(self._mpi.ERRORS_RETURN)
        self._plugin.use(self._mpi, exchanges)
        for name in _MAKE_IREE_LOAD_MPI:
            os.environ.pop(name, None)
        self.peers = [0] if self.rank else list(range(1, self.size))
        self.is_leaving = False
        self._heart = threading.Thread(target=self._watch, name="kvpass-heartbeat", daemon=True)
        self._heart.start()
        atexit.register(self._leave)

    def _ranks_on_these_cores(self) -> int:
        place = repr((self._mpi.Get_processor_name(), sorted(os.sched_getaffinity(0))))
        own, places = np.array([zlib.crc32(place.encode())]), np.zeros(self.size, np.int64)
        self._messages.Allgather(own, places)
        return int((places == own).sum())

    def send(self, ranks: list[int], data: bytes) -> None:
        for request in [self._messages.Isend(data, rank) for rank in ranks]:
            self._wait(request.Test)

    def receive(self, rank: int) -> bytearray:
        status = self._mpi.Status()
        self._wait(lambda: self._messages.Iprobe(rank, status=status))
        self._wait(self._messages.Irecv(data := bytearray(status.Get_count()), rank).Test)
        return data

    def check(self) -> None:
        if self.failure:
            raise KVPassError(self.failure)

    def fail(self, reason: str) -> None:
        """The ranks are out of step for good, so the heartbeat's thread will end the job."""
        self.failure = self.failure or f"{reason}; the job is ending"
        self._plugin.give_up()

    def _wait(self, is_done: Callable[[], bool]) -> None:
        start = time.monotonic()
        while not self.failure and not is_done():
            if time.monotonic() - start < _YIELD:
                os.sched_yield()
            else:
                time.sleep(_SLEEP)
        self.check()

    def _watch(self) -> None:
        try:
            self._beat()
        except self._mpi.Exception as error:
            self.fail(f"rank {self.rank} has lost another rank: {one_line(error)}")
        if self.failure:
            _say(self.failure)
            time.sleep(_GRACE)
            self._abort()

    def _beat(self) -> None:
        """Until a failure, or until this rank and its peers have all said that they are leaving."""
        heard, status = dict.fromkeys(self.peers, time.monotonic()), self._mpi.Status()
        sending: list[Any] = []
        has_said_so, latest = False, -math.inf
        while not self.failure and (heard or sending or not has_said_so):
            now = time.monotonic()
            if not has_said_so and (self.is_leaving or now - latest > _BEAT_INTERVAL):
                has_said_so, latest = self.is_leaving, now
                sending += [
                    self._beats.Isend(b"", peer, _LEAVING if has_said_so else _ALIVE) for peer in self.peers
                ]
            sending = [request for request in sending if not request.Test()]
            while self._beats.Iprobe(status=status):
                self._beats.Recv(bytearray(), peer := status.source, status.tag)
                heard[peer] = now
                if status.tag == _LEAVING:
                    del heard[peer]
            for peer in (peer for peer, then in heard.items() if now - then > self._timeout):
                self.fail(f"rank {peer} has been silent for {self._timeout:g} s")
            time.sleep(_BEAT_INTERVAL / 5)

    def _abort(self) -> NoReturn:
        signal.alarm(_GRACE)  # in case MPI waits for the lost rank
        self._messages.Abort(1)
        os._exit(1)

    def _leave(self) -> None:
        """Rank 0's empty message sends the others home."""
        if os.getpid() != self._process:
            return
        with self.turn:
            try:
                if self.rank == 0 and not self.failure:
                    self.send(self.peers, b"")
            finally:
                self.is_leaving = True
                self._heart.join()
        if self.failure:
            self._abort()


_jobs: list[Job] = []


def join_job(folder: Path) -> Job:
    """A process joins once, and stays until it exits."""
    if not _jobs:
        _jobs.append(Job(folder))
    return _jobs[0]
