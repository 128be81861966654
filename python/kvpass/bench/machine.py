"""Measures what this host's CPU allows: how fast it reads memory, and how fast it multiplies."""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from importlib.resources import files
from importlib.resources.abc import Traversable
from threading import Barrier

import numpy as np

from kvpass.artifact.host import default_threads, host_cores
from kvpass.targets.kernels.abi import DOTS

_BYTES = 2**30  # beyond any cache
_OPERATIONS = 2**33
_READ_PATTERNS = [(streams, ahead) for streams in (1, 2, 3, 4) for ahead in (0, 256, 512, 4096)]


def _library(arch: str) -> Traversable:
    return files("kvpass").joinpath("runtime", "probes", f"{arch}.so")


def has_probes(arch: str) -> bool:
    return arch.isalnum() and _library(arch).is_file()


class Machine:
    def __init__(self, arch: str, threads: int | None) -> None:
        self._probes = ctypes.CDLL(str(_library(arch)))
        self._cores = host_cores()
        self._threads = threads or default_threads()

    def bandwidth(self) -> float:
        """Bytes a second, read in the way that suits this CPU best."""
        return self._read(*self._best_pattern)

    def peak_arithmetic(self, product: str = "f32") -> float:
        """Operations a second, in a type that this instruction set multiplies. A multiply-add is two."""
        words = map(ctypes.c_int64, (DOTS[product], _OPERATIONS))
        work = partial(self._probes.kvpass_probe_multiply, *words, ctypes.c_float(0.5))
        return _OPERATIONS * self._calls_per_second([work] * self._threads)

    @cached_property
    def _memory(self) -> np.ndarray:
        return np.ones((self._threads, _BYTES // self._threads // 4096 * 4096), np.uint8)

    @cached_property
    def _best_pattern(self) -> tuple[int, int]:
        return max(_READ_PATTERNS, key=lambda way: self._read(*way) + self._read(*way))

    def _read(self, streams: int, ahead: int) -> float:
        size = self._memory.shape[1]
        works = [
            partial(
                self._probes.kvpass_probe_read, *map(ctypes.c_int64, (row.ctypes.data, size, streams, ahead))
            )
            for row in self._memory
        ]
        return size * self._calls_per_second(works)

    def _calls_per_second(self, works: list[partial]) -> float:
        together = Barrier(len(works))

        def timed(number: int, work: Callable[[], object]) -> tuple[float, float]:
            with suppress(OSError, AttributeError):  # in so short a time, two threads may share a core
                os.sched_setaffinity(0, self._cores[number % len(self._cores)])
            together.wait()
            start = time.perf_counter()
            work()
            return start, time.perf_counter()

        with ThreadPoolExecutor(len(works)) as pool:
            starts, ends = zip(*pool.map(timed, range(len(works)), works), strict=True)
        return len(works) / float(max(ends) - min(starts))
