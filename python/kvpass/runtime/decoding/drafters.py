"""The drafters of speculative decoding: prompt lookup, and a draft model."""

from functools import partial
from itertools import cycle, islice
from typing import Protocol

import numpy as np

from kvpass.runtime.cache.appending import append
from kvpass.runtime.cache.cache import Cache, Run
from kvpass.runtime.cache.history import History
from kvpass.runtime.decoding.request import Chooser
from kvpass.runtime.decoding.sampling import Sampler

_LONGEST_NGRAM = 8
# A draft model prefills only the end of a long prompt: as much as adds this share to the target's prefill.
_PROMPT_SHARE, _MIN_PREFILL = 0.08, 64


class Drafter(Protocol):
    step_cost: float  # in decode steps of the target

    def draft(self, tokens: list[int], steps: int) -> list[int]:
        """What may follow `tokens`, after at most that many steps of its own."""

    def close(self) -> None: ...


class PromptLookup:
    """Copies what followed the longest earlier match of the last few tokens; of equal ones, the latest."""

    step_cost = 0.0

    def draft(self, tokens: list[int], steps: int) -> list[int]:
        text = np.array(tokens)
        follows, matched = np.arange(1, len(text)), 0
        while matched < min(_LONGEST_NGRAM, len(text)):
            longer = follows[(follows > matched) & (text[follows - 1 - matched] == text[-1 - matched])]
            if not len(longer):
                break
            follows, matched = longer, matched + 1
        # A copy that reaches the end of the text goes on with what it has copied.
        return list(map(int, islice(cycle(tokens[follows[-1] :]), steps))) if matched else []

    def close(self) -> None:
        """It holds nothing."""


class DraftModel:
    """A smaller model, which is given tokens of its own vocabulary.

    A draft changes only the speed, so there is none while that model is busy or has no free slot.
    """

    def __init__(
        self, cache: Cache, answer: Chooser | None, logit_count: int, step_cost: float, owner: object
    ) -> None:
        """It chooses as `answer` will, or without one greedily. `owner` keeps the cache open."""
        self.step_cost = step_cost
        self._cache, self._answer, self._logit_count, self._owner = cache, answer, logit_count, owner
        self._sampler = answer.sampler if answer else Sampler()
        self._history: History | None = None
        self._start = 0  # its context may be shorter than the text

    def draft(self, tokens: list[int], steps: int) -> list[int]:
        context, interface = self._cache.capacity, self._cache.manifest.interface
        if self._history is None or not len(self._history):
            affordable = _PROMPT_SHARE * len(tokens) / max(self.step_cost, _PROMPT_SHARE)
            self._start = max(len(tokens) - max(round(affordable), _MIN_PREFILL), 0)
        if not 0 < len(tokens) - self._start <= context:
            self._start = max(len(tokens) - (context + 1) // 2, 0)
        # Models that share a tokenizer may still pad their vocabularies to different sizes.
        text = [min(int(token), interface.vocab_size - 1) for token in tokens[self._start :]]
        shared = min(interface.vocab_size, interface.logit_count, self._logit_count)
        draft: list[int] = []
        while len(draft) < steps and len(text) <= context:
            found: list[np.ndarray] = []
            self._cache.lock.run_if_free(partial(self._forward, text, found))
            if not found:
                break
            logits = np.full(self._logit_count, -np.inf, np.float32)
            logits[:shared] = found[0][:shared]
            if self._answer:
                logits = self._answer.scores(logits, draft)
            draft.append(self._sampler.peek(logits, len(draft)))
            text.append(draft[-1])
        return draft

    def _forward(self, text: list[int], found: list[np.ndarray]) -> None:
        if self._history is None and self._cache.has_free_slot:
            self._history = self._cache.open()
        if self._history is not None:
            found.extend(append(self._cache, [Run(self._history, self._history.crop_to(text), 1)]))

    def close(self) -> None:
        if self._history is not None:
            self._cache.close_later(self._history)
