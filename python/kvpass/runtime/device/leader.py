"""Rank 0's engine for a distributed artifact. Each call goes to its own module and to the other ranks."""

import json
import shlex
import signal
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from kvpass.artifact.manifest import Manifest
from kvpass.cache_types import STORAGE
from kvpass.errors import KVPassError, one_line
from kvpass.runtime.device.batch import Batch, NotFiniteError
from kvpass.runtime.device.follower import Load, fingerprint, open_rank
from kvpass.runtime.device.job import Job, join_job
from kvpass.runtime.device.launcher import is_launched
from kvpass.runtime.device.sizes import Sizes
from kvpass.runtime.device.stages import Stages

_models = count()
# Models whose closing the other ranks have yet to hear of: the garbage collector may close one mid-command.
_closed: list[int] = []


def _join(folder: Path, ranks: int) -> Job:
    job = join_job(folder) if is_launched() else None
    if job is None or job.size != ranks:
        raise KVPassError(
            f"{folder} is for {ranks} ranks, not {job.size if job else 1}; "
            f"start it as in: mpiexec -n {ranks} kvpass generate {shlex.quote(str(folder))} ..."
        )
    return job


def _own_numbers(manifest: Manifest) -> list[int]:
    """For each tensor of `paged`, its number in its rank's module."""
    seen: Counter[int] = Counter()
    numbers = []
    for tensor in manifest.paged:
        numbers.append(seen[tensor.device])
        seen[tensor.device] += 1
    return numbers


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Ctrl-C waits for the block's end, so that the ranks stay in step. A second one does not."""
    usual, has_come = signal.getsignal(signal.SIGINT), False
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def defer(*_: object) -> None:
        nonlocal has_come
        has_come = True
        signal.signal(signal.SIGINT, usual)

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if has_come:
            usual(signal.SIGINT, None)


class Leader:
    """It has the methods of `Engine` that the cache and the model call."""

    def __init__(
        self, folder: Path, manifest: Manifest, sizes: Sizes, threads: int | None, uris: Sequence[str]
    ) -> None:
        self._job = job = _join(folder, manifest.interface.devices)
        self._model, self._paged, self._numbers = next(_models), manifest.paged, _own_numbers(manifest)
        path = None if folder == job.folder else str(folder.absolute())
        load = Load(path, fingerprint(manifest), astuple(sizes), threads, uris)
        with self._command(job.peers, "load", *load):
            refusal = self._load(folder, manifest, load)
        if refusal:
            raise KVPassError(refusal)
        self.stages = Stages(manifest) if self._own.has_output_head else None

    def _load(self, folder: Path, manifest: Manifest, load: Load) -> str | None:
        """No rank loads its module unless all can. Gives the first refusal."""
        job, has_voted = self._job, False
        refusals: list[str] = []

        def vote() -> None:
            nonlocal has_voted
            replies = {rank: json.loads(job.receive(rank)) for rank in job.peers}
            refusals.extend(f"on rank {rank}, {each}" for rank, each in replies.items() if each)
            job.send([rank for rank, each in replies.items() if not each], json.dumps(not refusals).encode())
            has_voted = True

        def agree() -> None:
            vote()
            if refusals:
                raise KVPassError(refusals[0])

        try:
            self._own = open_rank(job, folder, manifest, load, agree)
        except KVPassError as error:
            if has_voted and not refusals:
                raise
            refusals.append(str(error))
            if not has_voted:
                vote()
            return refusals[0]
        for rank in job.peers:
            job.receive(rank)
        return None

    @contextmanager
    def _command(self, ranks: list[int], command: str, *arguments: Any) -> Iterator[None]:
        """The block does this rank's part. If it is cut short, the others would wait for ever."""
        job, message = self._job, json.dumps([command, self._model, *arguments], default=int).encode()
        with job.lock, _interrupt_deferred():
            job.check()
            if job.is_leaving or (command != "load" and not hasattr(self, "_own")):
                raise KVPassError("the model is closed")
            try:
                self._announce_closed()
                job.send(ranks, message)
                yield
            except NotFiniteError:  # found after the step
                raise
            except Exception as error:
                job.fail(f"rank 0 failed: {one_line(error)}")
                raise KVPassError(job.failure) from error
            except BaseException:
                job.fail("rank 0 was interrupted within a step")
                raise

    def _announce_closed(self) -> None:
        while _closed:
            self._job.send(self._job.peers, json.dumps(["close", _closed.pop()]).encode())

    def run(self, batch: Batch, greedy: bool) -> np.ndarray:
        if not self.stages:
            with self._command(self._job.peers, "forward", *batch.inputs):
                return self._own.run(batch, greedy)
        parts = self.stages.cut(batch.inputs)
        with self._command(self._job.peers, "stage", *parts):
            for part in parts:
                self._own.forward_without_result(part.inputs)
            hidden = np.frombuffer(self._job.receive(self._job.size - 1), np.float32)
        return batch.wanted_of(self._own.output_head(hidden.reshape(len(batch.rows), -1), greedy))

    def cache_bytes(self) -> list[int]:
        with self._command(self._job.peers, "cache_bytes"):
            others = [json.loads(self._job.receive(rank))[0] for rank in self._job.peers]
            return [*self._own.cache_bytes(), *others]

    def write_table(self, slot: int, pages: list[list[int]]) -> None:
        with self._command(self._job.peers, "write_table", slot, pages):
            self._own.write_table(slot, pages)

    def copy_page(self, pool: int, source: int, destination: int) -> None:
        with self._command(self._job.peers, "copy_page", pool, source, destination):
            self._own.copy_page(pool, source, destination)

    def read_page(self, number: int, page: int) -> np.ndarray:
        tensor, own = self._paged[number], self._numbers[number]
        with self._command([tensor.device] if tensor.device else [], "read_page", own, page):
            if tensor.device:
                return np.frombuffer(self._job.receive(tensor.device), STORAGE[tensor.dtype])
            return self._own.read_page(own, page)

    def write_page(self, number: int, page: int, elements: np.ndarray) -> None:
        rank, own = self._paged[number].device, self._numbers[number]
        with self._command([rank] if rank else [], "write_page", own, page):
            if rank:
                self._job.send([rank], elements.tobytes())
            else:
                self._own.write_page(own, page, elements)

    def encode_tile(self, pixels: np.ndarray, tokens: int) -> np.ndarray:
        return self._own.encode_tile(pixels, tokens)

    def close(self) -> None:
        if not hasattr(self, "_own"):
            return
        self._own.close()
        del self._own
        _closed.append(self._model)
        if not self._job.failure and not self._job.is_leaving and self._job.lock.acquire(blocking=False):
            try:
                with suppress(KVPassError):
                    self._announce_closed()
            finally:
                self._job.lock.release()

    def leak(self) -> None:
        self._own.leak()
