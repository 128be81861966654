"""An answer as a stream of tokens: a client of the scheduler."""

import weakref
from collections import deque
from contextlib import suppress
from typing import Self

from kvpass.errors import KVPassError
from kvpass.runtime.decoding.logprobs import Logprobs
from kvpass.runtime.decoding.request import Request
from kvpass.runtime.decoding.scheduler import Scheduler
from kvpass.runtime.device.lock import EngineLock
from kvpass.runtime.text.answer import Answer
from kvpass.runtime.text.tools import ToolCall
from kvpass.runtime.text.transcript import Token


class Generation:
    """Made by `Model.generate`. It joins the scheduler when its first token is asked for."""

    def __init__(
        self,
        request: Request,
        scheduler: Scheduler,
        lock: EngineLock,
        owner: object,
        group: deque[Request] | None = None,
    ) -> None:
        """`group` has the requests for one prompt, this one among them. They are submitted together."""
        self._request, self._scheduler, self._lock = request, scheduler, lock
        self._owner = owner  # keeps the model alive
        self._unsubmitted = deque([request]) if group is None else group  # only one thread gets to pop each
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

    @property
    def prompt_ids(self) -> list[int]:
        return self._request.answer.prompt

    @property
    def prompt_logprobs(self) -> list[Logprobs]:
        """If they were asked for, of the prompt's tokens from the second on, as far as it is read."""
        return self._request.prompt_logprobs

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those that the model has completed so far."""
        answer = self._request.answer
        return list(answer.tool_calls) if isinstance(answer, Answer) else []

    def limit(self, max_tokens: int) -> None:
        """Before it starts, lowers its limit to that many tokens."""
        answer = self._request.answer
        assert isinstance(answer, Answer)
        answer.max_tokens = min(answer.max_tokens, max_tokens)

    def start(self) -> None:
        """Joins the scheduler now, so that it is batched with the others before it is read."""
        with suppress(IndexError):
            while self._unsubmitted:
                self._scheduler.submit(self._unsubmitted.popleft())

    def poll(self) -> tuple[list[Token], bool, KVPassError | None]:
        """For a caller that steps the scheduler itself: the new tokens, whether it is over, and any error."""
        request, is_done = self._request, self._request.is_done
        tokens = [request.ready.popleft() for _ in range(len(request.ready))]
        return tokens, is_done, request.error if is_done else None

    def cancel(self) -> None:
        """As `close`, but it does not wait: the scheduler frees the pages before its next step."""
        self._request.cancel()

    def close(self) -> None:
        self._request.cancel()
        with suppress(KVPassError), self._lock.held():  # a closed model holds nothing
            self._scheduler.sweep()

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
                if not self._lock.run_if_free(self._step):
                    self._lock.wait()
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
