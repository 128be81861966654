"""An answer as a stream of tokens: a client of the scheduler."""

import weakref
from contextlib import suppress
from typing import Self

from kvpass.errors import KVPassError
from kvpass.runtime.decoding.request import Request
from kvpass.runtime.decoding.scheduler import Scheduler
from kvpass.runtime.device.turns import Turns
from kvpass.runtime.text.answer import Token


class Generation:
    """Made by `Model.generate`. It joins the scheduler when its first token is asked for."""

    def __init__(self, request: Request, scheduler: Scheduler, turns: Turns, owner: object) -> None:
        self._request, self._scheduler, self._turns = request, scheduler, turns
        self._owner = owner  # a model that nothing refers to closes
        self._unsubmitted = [request]  # only one thread gets to pop it
        weakref.finalize(self, request.cancel)

    @property
    def finish_reason(self) -> str | None:
        """None until it is known; then "end", "length", "context", "error" or "cancelled"."""
        return self._request.answer.finish or ("cancelled" if self._request.is_cancelled else None)

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens were in the cache already."""
        return self._request.cached_tokens

    @property
    def drafted(self) -> int:
        """How many drafted tokens the model has checked so far."""
        return self._request.drafted

    @property
    def accepted(self) -> int:
        """How many of those it kept."""
        return self._request.accepted

    def start(self) -> None:
        """Joins the scheduler now, so that it is batched with the others before it is read."""
        with suppress(IndexError):
            self._scheduler.submit(self._unsubmitted.pop())

    def close(self) -> None:
        self._request.cancel()
        with suppress(KVPassError), self._turns.take():  # a closed model holds nothing
            self._scheduler.tidy()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        request = self._request
        try:
            while not request.is_cancelled:
                is_over = request.is_done
                with suppress(IndexError):
                    token: Token = request.ready.popleft()
                    return token
                if is_over:
                    break
                self.start()
                if not self._turns.if_free(self._step):
                    self._turns.wait()
        except BaseException:
            request.cancel()
            raise
        error, request.error = None if request.is_cancelled else request.error, None
        try:
            raise error or StopIteration
        finally:
            del error  # which would make a cycle with this frame, and keep the model open

    def _step(self) -> None:
        if not self._request.ready and not self._request.is_done:
            self._scheduler.step()
