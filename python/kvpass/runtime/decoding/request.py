"""A request, as the scheduler sees it."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from kvpass.cache_spec import ROLLBACK_TOKENS
from kvpass.errors import KVPassError
from kvpass.runtime.cache.history import History
from kvpass.runtime.decoding.logprobs import Logprobs
from kvpass.runtime.decoding.sampling import Sampler


class Chooser(Protocol):
    """Chooses an answer's tokens, and says where it ends."""

    prompt: list[int]
    ids: list[int]
    finish: str | None
    sampler: Sampler

    @property
    def tokens_left(self) -> int: ...
    @property
    def needs_logits(self) -> bool: ...
    def scores(self, logits: np.ndarray, draft: list[int]) -> np.ndarray: ...
    def choose(self, row: Any) -> int: ...
    def add(self, token: int) -> list[Any]: ...
    def end(self, reason: str) -> list[Any]: ...


class Proposer(Protocol):
    def propose(self, tokens: list[int], most: int) -> list[int]: ...
    def update(self, drafted: int, accepted: int) -> None: ...
    def close(self) -> None: ...


class Request:
    def __init__(self, answer: Chooser, proposer: Proposer | None = None, sinks: int | None = None) -> None:
        self.answer, self.proposer, self.sinks = answer, proposer, sinks
        self.history: History | None = None  # while it runs
        self.borrows_history = False  # the history is a client's, so it is neither preempted nor closed
        self.pending = list(answer.prompt)  # the tokens that come next in the history
        self.prepare: Callable[[History], int] | None = None  # fills its history, in place of a prefix
        self.wanted = 1  # how many of the last pending tokens need logits
        self.most_tokens = sys.maxsize  # in one step
        self.salt: str | None = None  # of its history
        self.last_step = 0
        self.is_cancelled = False

        # For the client, who reads them without the lock.
        self.ready: deque[Any] = deque()
        self.error: KVPassError | None = None
        self.is_done = False  # nothing more will be ready
        self.cached_tokens = self.drafted = self.accepted = 0
        self.prompt_logprobs: list[Logprobs] = []

    @property
    def needs_logits(self) -> bool:
        return self.answer.needs_logits

    @property
    def is_decoding(self) -> bool:
        """After a rejected draft, recurrent layers run its accepted tokens again."""
        return len(self.pending) == 1 or bool(self.drafted and 1 < len(self.pending) <= ROLLBACK_TOKENS)

    @property
    def is_over(self) -> bool:
        """An answer of no tokens still has its prompt cache to write."""
        return self.is_cancelled or bool(self.error or (self.answer.finish and not self.prepare))

    def continue_in(self, history: History, pending: list[int]) -> None:
        """Borrows a client's history, which holds all of the prompt before `pending`."""
        self.history, self.borrows_history = history, True
        self.pending = history.pop_uncached() + pending
        self.cached_tokens = len(history)

    def cancel(self) -> None:
        """From any thread, at any time."""
        self.is_cancelled = True

    def advance(self, count: int, rows: np.ndarray, draft: list[int]) -> None:
        """After a call ran `count` of its tokens, and gave any `rows` that it wanted.

        Every token is the answer's choice from the model's own logits. A draft is accepted for as long as
        it equals those choices.
        """
        if not len(rows):
            del self.pending[:count]
            return
        assert self.history is not None
        answer, accepted = self.answer, 0
        for row, drafted in zip(rows, [*draft, None], strict=True):
            self.ready += answer.add(token := answer.choose(row))
            if token != drafted or answer.finish:
                break
            accepted += 1
        self.pending = [token]
        if accepted < len(draft):
            self.history.truncate(len(self.history) - len(draft) + accepted)
            self.pending[:0] = self.history.pop_uncached()
        self.drafted, self.accepted = self.drafted + len(draft), self.accepted + accepted
        if self.proposer:
            self.proposer.update(len(draft), accepted)

    def stop_drafting(self) -> None:
        if proposer := self.proposer:
            self.proposer = None
            proposer.close()

    def fail(self, error: KVPassError, reason: str = "error") -> None:
        self.error = error
        self.ready += self.answer.end(reason)
