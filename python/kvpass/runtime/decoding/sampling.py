"""Chooses the next token from logits."""

import sys
from collections import deque
from functools import cached_property

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number

_FIRST_GUESS_AT_NUCLEUS = 256
_NUMBER = (int, float, np.floating)


def _most_likely(weights: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest, largest first, without sorting the rest."""
    chosen = np.argpartition(weights, -count)[-count:] if count < len(weights) else np.arange(len(weights))
    return chosen[np.argsort(-weights[chosen], kind="stable")]


class Sampler:
    """Temperature, then top-k, then top-p, in transformers' order. A temperature of 0 is greedy.

    Without a temperature, it is greedy unless top-k or top-p is given.

    A sample is the winner of a race: each token's weight over its own exponential noise. A draft model can
    run the same race ahead of time, and mostly finds the same winner, without having any say in it.
    """

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        top_p = 1.0 if top_p is None else top_p
        if not isinstance(top_p, _NUMBER) or not 0 < top_p <= 1:
            raise KVPassError(f"--top-p must be above 0 and at most 1, not {top_p!r:.40}")
        self._top_k = 0 if top_k is None else whole_number(top_k, "--top-k", 0)
        if not isinstance(temperature, _NUMBER) or not 0 <= temperature <= sys.float_info.max:
            raise KVPassError(f"--temperature must be 0 or more, not {temperature!r:.40}")
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._seed = None if seed is None else whole_number(seed, "--seed", 0)
        self._noises: deque[np.ndarray] = deque()  # for the next choices, in order

    @property
    def is_greedy(self) -> bool:
        return self._temperature == 0

    @cached_property
    def _random(self) -> "np.random.Generator":
        return np.random.default_rng(self._seed)  # only now, as a greedy run is spared its import

    def choose(self, logits: np.ndarray) -> int:
        if self.is_greedy:
            return int(logits.argmax())
        tokens, scores = self._race(logits, 0)
        self._noises.popleft()
        return int(tokens[scores.argmax()])

    def foresee(self, logits: np.ndarray, ahead: int) -> tuple[int, float]:
        """What `choose` would make of `logits` after `ahead` other choices, and how clearly, up to 1."""
        if self._temperature == 0:
            return int(logits.argmax()), float(1 / np.exp(logits - logits.max()).sum())
        tokens, scores = self._race(logits, ahead)
        return int(tokens[scores.argmax()]), float(scores.max() / scores.sum())

    def _race(self, logits: np.ndarray, ahead: int) -> tuple[np.ndarray, np.ndarray]:
        while len(self._noises) <= ahead:
            self._noises.append(self._random.standard_exponential(len(logits)))
        tokens, weights = self._candidates(logits)
        return tokens, weights / self._noises[ahead][tokens]

    def _candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens = _most_likely(logits, self._top_k) if self._top_k else np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self._temperature)
        if self._top_p < 1:
            needed = self._top_p * weights.sum()
            nucleus = _most_likely(weights, _FIRST_GUESS_AT_NUCLEUS)
            if weights[nucleus].sum() < needed:
                nucleus = _most_likely(weights, len(weights))
            nucleus = nucleus[: np.searchsorted(np.cumsum(weights[nucleus]), needed) + 1]
            tokens, weights = tokens[nucleus], weights[nucleus]
        return tokens, weights
