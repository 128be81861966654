"""Threads take turns with an engine, until it is closed."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from kvpass.errors import KVPassError

_LONGEST_WAIT = 0.02  # in seconds; not every turn that ends wakes those who wait


class Turns:
    def __init__(self) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()
        self._ended, self._waiters = threading.Condition(), 0
        self._is_closed = False

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def check_open(self) -> None:
        if self.is_inherited:
            raise KVPassError("the model's threads do not survive a fork; load it in this process")
        if self._is_closed:
            raise KVPassError("the model is closed")

    def take(self) -> AbstractContextManager[object]:
        """Turns nest. This is the lock itself, as Ctrl-C could leave one held that Python code acquires."""
        self.check_open()
        return self._lock

    def if_free(self, work: Callable[[], object]) -> bool:
        """Does the work in a turn, unless another thread has one."""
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
            with self._ended:
                self._ended.notify_all()
        return taken[0]

    def wait(self) -> None:
        """Until a turn ends. Waiting for the lock would not do: its holder may take it again and again."""
        with self._ended:
            self._waiters += 1
            try:
                self._ended.wait(_LONGEST_WAIT)
            finally:
                self._waiters -= 1

    def close(self, last_work: Callable[[], None]) -> None:
        self._is_closed = True
        with self._lock:
            last_work()
