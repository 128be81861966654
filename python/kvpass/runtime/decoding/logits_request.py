"""A request for logits, by a client that chooses its own tokens."""

from typing import Any

import numpy as np

from kvpass.runtime.cache.history import History
from kvpass.runtime.decoding.request import Request
from kvpass.runtime.decoding.sampling import Sampler


class _NoAnswer:
    tokens_left, needs_logits = 0, True

    def __init__(self, prompt: list[int]) -> None:
        self.prompt, self.sampler = prompt, Sampler()
        self.ids: list[int] = []
        self.finish: str | None = None

    def scores(self, logits: np.ndarray, draft: list[int]) -> np.ndarray:
        return logits

    def choose(self, row: Any) -> int:
        return self.sampler.choose(row)

    def add(self, token: int) -> list[Any]:
        return []

    def end(self, reason: str) -> list[Any]:
        self.finish = reason
        return []


class LogitsRequest(Request):
    """Runs `tokens`, and puts the logits of the last `wanted` in `ready`, an array for each step.

    It crops and extends a `history` to them. Without one, it queues, and starts from the prefix cache.
    """

    def __init__(self, tokens: list[int], wanted: int, history: History | None = None) -> None:
        super().__init__(_NoAnswer(tokens))
        self.wanted = wanted
        if history is not None:
            self.continue_in(history, history.crop_to(tokens, wanted))

    def advance(self, count: int, rows: np.ndarray, draft: list[int]) -> None:
        del self.pending[:count]
        self.wanted -= len(rows)  # so that none comes twice after a preemption
        self.ready.append(rows)
        if not self.pending:
            self.answer.end("end")
