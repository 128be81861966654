"""Ways to guess a model's next tokens cheaply."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from kvpass.runtime.cache.appending import append
from kvpass.runtime.cache.cache import Cache, Run
from kvpass.runtime.cache.history import History
from kvpass.runtime.decoding.request import Chooser
from kvpass.runtime.decoding.sampling import Sampler

# How often a text goes on as it did before, once its last 1, 2, ... tokens have.
_CHANCE_BY_MATCH = (0.3, 0.5, 0.65, 0.75, 0.8, 0.85, 0.9, 0.93)
# How often two models agree where the smaller is at a loss.
_LEAST_CHANCE = 0.25
# Of a long prompt, a draft model reads only as much of the end as adds this share to the target's reading.
_PROMPT_SHARE, _ALWAYS_READ = 0.08, 64


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right if those before it are, by the drafter's own reckoning


class Drafter(Protocol):
    step_cost: float  # in decode steps of the target

    def drafts(self, tokens: list[int]) -> Iterator[list[Guess]]:
        """Each step gives the whole draft so far, of what follows `tokens`."""

    def close(self) -> None: ...


class PromptLookup:
    """Copies what followed the longest earlier match of the last few tokens; of equal ones, the latest."""

    step_cost = 0.0

    def drafts(self, tokens: list[int]) -> Iterator[list[Guess]]:
        text = np.array(tokens)
        follows, matched = np.arange(1, len(text)), 0
        while matched < min(len(_CHANCE_BY_MATCH), len(text)):
            longer = follows[(follows > matched) & (text[follows - 1 - matched] == text[-1 - matched])]
            if not len(longer):
                break
            follows, matched = longer, matched + 1
        draft: list[Guess] = []
        while matched:
            source = tokens[follows[-1] :]  # a copy that catches up with itself repeats
            chance = _CHANCE_BY_MATCH[min(matched + len(draft), len(_CHANCE_BY_MATCH)) - 1]
            draft = [*draft, Guess(int(source[len(draft) % len(source)]), chance)]
            yield draft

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

    def drafts(self, tokens: list[int]) -> Iterator[list[Guess]]:
        context, interface = self._cache.capacity, self._cache.manifest.interface
        if self._history is None or not len(self._history):
            affordable = _PROMPT_SHARE * len(tokens) / max(self.step_cost, _PROMPT_SHARE)
            self._start = max(len(tokens) - max(round(affordable), _ALWAYS_READ), 0)
        if not 0 < len(tokens) - self._start <= context:
            self._start = max(len(tokens) - (context + 1) // 2, 0)
        # Models that share a tokenizer may still pad their vocabularies to different sizes.
        text = [min(int(token), interface.vocab_size - 1) for token in tokens[self._start :]]
        shared = min(interface.vocab_size, interface.logit_count, self._logit_count)
        draft: list[Guess] = []
        while len(text) <= context:
            found: list[np.ndarray] = []
            self._cache.turns.if_free(partial(self._read, text, found))
            if not found:
                return
            logits = np.full(self._logit_count, -np.inf, np.float32)
            logits[:shared] = found[0][:shared]
            if self._answer:
                logits = self._answer.scores(logits, [guess.token for guess in draft])
            token, clarity = self._sampler.foresee(logits, len(draft))
            draft = [*draft, Guess(token, _LEAST_CHANCE + (1 - _LEAST_CHANCE) * clarity)]
            text.append(token)
            yield draft

    def _read(self, text: list[int], found: list[np.ndarray]) -> None:
        if self._history is None and self._cache.has_free_slot:
            self._history = self._cache.open()
        if self._history is not None:
            found.extend(append(self._cache, [Run(self._history, self._history.crop_to(text), 1)]))

    def close(self) -> None:
        if self._history is not None:
            self._cache.abandon(self._history)
