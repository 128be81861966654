"""A request that also wants the log-probabilities of its prompt."""

import numpy as np

from kvpass.runtime.decoding.logprobs import logprobs_of
from kvpass.runtime.decoding.request import Chooser, Proposer, Request

_MAX_ROWS = 128  # in a step, as each has a logit for the whole vocabulary


class ScoringRequest(Request):
    def __init__(self, answer: Chooser, proposer: Proposer | None, alternatives: int) -> None:
        super().__init__(answer, proposer)
        self._alternatives = alternatives
        self.wanted, self.most_tokens = len(answer.prompt), _MAX_ROWS

    @property
    def needs_logits(self) -> bool:
        return self.wanted > 1 or super().needs_logits

    @property
    def is_over(self) -> bool:
        return super().is_over if self.wanted == 1 else self.is_cancelled or bool(self.error)

    def advance(self, count: int, rows: np.ndarray, draft: list[int]) -> None:
        scored = rows[: self.wanted - 1]
        for row in scored:
            self.wanted -= 1
            token = self.answer.prompt[-self.wanted]
            self.prompt_logprobs.append(logprobs_of(row, token, self._alternatives))
        super().advance(count, rows[:0] if self.answer.finish else rows[len(scored) :], draft)
