"""The thread that takes the scheduler's steps for all requests. It never waits for a client."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from kvpass.errors import KVPassError
from kvpass.runtime.decoding.constraint import ConstraintError
from kvpass.runtime.generation import Generation
from kvpass.runtime.model import Model
from kvpass.runtime.text.transcript import Token
from kvpass.server.errors import ApiError, api_error
from kvpass.server.metrics import Metrics

_Result = TypeVar("_Result")


class Update(NamedTuple):
    number: int  # of the answer, in its request
    tokens: list[Token]
    is_over: bool


class Job:
    """The answers to one request. Make it in the event loop."""

    def __init__(self, answers: list[Generation], on_over: Callable[[], None]) -> None:
        self.answers, self.on_over = answers, on_over
        self.updates: asyncio.Queue[list[Update] | ApiError] = asyncio.Queue()
        self.loop = asyncio.get_running_loop()
        # For the thread: the answers that are not over, and when each had its latest token.
        self.unfinished: dict[int, float | None] = dict.fromkeys(range(len(answers)))
        self.start = time.perf_counter()

    def cancel(self) -> None:
        for answer in self.answers:
            answer.cancel()

    def deliver(self, news: list[Update] | ApiError, is_over: bool) -> None:
        self.updates.put_nowait(news)
        if is_over:
            self.on_over()


def _failure(error: KVPassError, answer: Generation) -> ApiError:
    is_clients = isinstance(error, ConstraintError) or answer.finish_reason == "context"
    return ApiError(400 if is_clients else 500, str(error))


class Batcher:
    def __init__(self, model: Model, metrics: Metrics) -> None:
        self._model, self._metrics = model, metrics
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._jobs: list[Job] = []
        self._preemptions = 0
        metrics.cache_bytes.set(sum(model.cache_bytes))
        self._thread = threading.Thread(target=self._run, name="kvpass-batcher", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        self._inbox.put(partial(self._start, job))

    async def call(self, work: Callable[[], _Result]) -> _Result:
        """Between two steps: another thread could wait long for the cache's lock."""
        future: Future[_Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(run)
        return await asyncio.wrap_future(future)

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _start(self, job: Job) -> None:
        for answer in job.answers:
            answer.start()
        self._jobs.append(job)

    def _run(self) -> None:
        while True:
            for _ in range(self._inbox.qsize() or int(not self._jobs)):  # it waits only if nothing runs
                if (work := self._inbox.get()) is None:
                    return
                work()
                del work
            with self._model.cache.lock.held():
                self._step()

    def _step(self) -> None:
        scheduler, fault = self._model.scheduler, None
        try:
            scheduler.step()
        except Exception as error:  # the scheduler has failed the answer that caused it, if it knows which
            fault = api_error(error)
            scheduler.sweep()
        news = [(job, self._poll(job)) for job in self._jobs]
        if fault and not any(isinstance(each, ApiError) for _, each in news):
            news = [(job, fault) for job in self._jobs]
        for job, each in news:
            if isinstance(each, ApiError):
                job.cancel()
                job.unfinished.clear()
                scheduler.sweep()
        self._jobs = [job for job in self._jobs if job.unfinished]
        self._measure()
        if deliveries := [partial(job.deliver, each, not job.unfinished) for job, each in news if each]:
            with suppress(RuntimeError):  # the event loop has been closed
                news[0][0].loop.call_soon_threadsafe(_call_all, deliveries)

    def _poll(self, job: Job) -> list[Update] | ApiError:
        updates, now, metrics = [], time.perf_counter(), self._metrics
        for number, latest in list(job.unfinished.items()):
            answer = job.answers[number]
            tokens, is_over, error = answer.poll()
            if error:
                return _failure(error, answer)
            if tokens:
                (metrics.first_token if latest is None else metrics.token_gap).observe(
                    now - (latest or job.start)
                )
                metrics.generated_tokens.inc(len(tokens))
                job.unfinished[number] = now
            if is_over := is_over or answer.finish_reason == "cancelled":
                del job.unfinished[number]
            if tokens or is_over:
                updates.append(Update(number, tokens, is_over))
        return updates

    def _measure(self) -> None:
        scheduler, metrics = self._model.scheduler, self._metrics
        if not self._jobs:  # an answer may have been cancelled since the step
            scheduler.sweep()
        metrics.running.set(scheduler.running)
        metrics.waiting.set(max(sum(len(job.unfinished) for job in self._jobs) - scheduler.running, 0))
        metrics.cache_bytes_used.set(sum(self._model.cache.bytes_used))
        metrics.preemptions.inc(scheduler.preemptions - self._preemptions)
        self._preemptions = scheduler.preemptions


def _call_all(calls: Iterable[Callable[[], None]]) -> None:
    for call in calls:
        call()
