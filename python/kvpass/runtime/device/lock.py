"""The lock by which threads share an engine, until it is closed."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from kvpass.errors import KVPassError

_LONGEST_WAIT = 0.02  # in seconds; only `run_if_free` wakes the waiters


class EngineLock:
    def __init__(self) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()
        self._released, self._waiters = threading.Condition(), 0
        self._is_closed = False

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def check_open(self) -> None:
        if self.is_inherited:
            raise KVPassError("the model's threads do not survive a fork; load it in this process")
        if self._is_closed:
            raise KVPassError("the model is closed")

    def held(self) -> AbstractContextManager[object]:
        """It is reentrant. This gives the bare lock: Ctrl-C in a Python wrapper could leave it held."""
        self.check_open()
        return self._lock

    def run_if_free(self, work: Callable[[], object]) -> bool:
        """Does the work with the lock held, unless another thread has it."""
        self.check_open()
        taken: list[bool] = []
        try:
            taken.extend(map(self._lock.acquire, [False]))  # no signal handler runs between the two
            if taken[0]:
                work()
        finally:
            if taken == [True]:
                self._lock.release()
        if taken[0] and self._waiters:
            with self._released:
                self._released.notify_all()
        return taken[0]

    def wait(self) -> None:
        """Until the lock is next released. Acquiring it could starve: its holder takes it again at once."""
        with self._released:
            self._waiters += 1
            try:
                self._released.wait(_LONGEST_WAIT)
            finally:
                self._waiters -= 1

    def close(self, last_work: Callable[[], None]) -> None:
        self._is_closed = True
        with self._lock:
            last_work()
