"""Chooses the next token from logits."""

import os
import sys
from functools import cached_property

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number

_GROUPS_FOR_EACH_WANTED = 8
_BLOCK = 512  # tokens
# Exponents are clamped, as `exp` is slow below this. Noise is too, so that a clamped weight is never drawn.
_MIN_EXPONENT, _MIN_NOISE = np.float32(-80), 1e-10
_NUMBER = (int, float, np.floating)


def most_likely(weights: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest, largest first, without sorting the rest."""
    groups = count * _GROUPS_FOR_EACH_WANTED
    if 2 * groups <= len(weights):
        # At least `count` weights reach the `count`th largest of the groups' maxima, and few more do.
        maxima = weights[: len(weights) // groups * groups].reshape(-1, groups).max(0)
        chosen = np.flatnonzero(~(weights < np.partition(maxima, -count)[-count]))
    else:
        chosen = np.arange(len(weights))
    if count < len(chosen):
        chosen = chosen[np.argpartition(weights[chosen], -count)[-count:]]
    return chosen[np.argsort(-weights[chosen], kind="stable")]


def _gumbel_max(weights: np.ndarray, random: "np.random.Generator") -> int:
    """An index, drawn in proportion to its weight."""
    scores = weights / np.maximum(random.standard_exponential(len(weights)), _MIN_NOISE)
    return int(scores.argmax())


def _block_sums(weights: np.ndarray) -> np.ndarray:
    sums: np.ndarray = np.einsum("ij->i", weights.reshape(-1, _BLOCK))
    return sums.astype(np.float64)


class Sampler:
    """Temperature, top-k, top-p, then min-p, in transformers' order. A temperature of 0 is greedy.

    Without a temperature, it is greedy unless one of the others is given.

    Gumbel-max sampling: the argmax of each weight over its own exponential noise, first among blocks of
    tokens and then within one. A draft model shares the noise, so it mostly draws the same token.
    """

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None and min_p is None else 1.0
        top_p, min_p = 1.0 if top_p is None else top_p, 0.0 if min_p is None else min_p
        if not isinstance(top_p, _NUMBER) or not 0 < top_p <= 1:
            raise KVPassError(f"--top-p must be above 0 and at most 1, not {top_p!r:.40}")
        if not isinstance(min_p, _NUMBER) or not 0 <= min_p <= 1:
            raise KVPassError(f"--min-p must be from 0 to 1, not {min_p!r:.40}")
        self._top_k = 0 if top_k is None else whole_number(top_k, "--top-k", 0)
        if not isinstance(temperature, _NUMBER) or not 0 <= temperature <= sys.float_info.max:
            raise KVPassError(f"--temperature must be 0 or more, not {temperature!r:.40}")
        self.is_greedy = temperature == 0
        self._scale = np.float32(1 / min(max(float(temperature), 1e-37), 1e37))  # within f32's range
        self._top_p, self._min_p = float(top_p), float(min_p)
        self._seed = None if seed is None else whole_number(seed, "--seed", 0)
        self._choices = 0

    @cached_property
    def _entropy(self) -> int:
        return int.from_bytes(os.urandom(16)) if self._seed is None else self._seed

    def choose(self, logits: np.ndarray) -> int:
        if self.is_greedy:
            return int(logits.argmax())
        self._choices += 1
        return self._draw(logits, self._choices)

    def peek(self, logits: np.ndarray, ahead: int) -> int:
        """What `choose` would give for `logits` after `ahead` other choices."""
        if self.is_greedy:
            return int(logits.argmax())
        return self._draw(logits, self._choices + 1 + ahead)

    def _draw(self, logits: np.ndarray, choice: int) -> int:
        """Top-p needs no sort. A token that is outside the nucleus rules out every less likely one too, and
        the draw is repeated among the rest: 1 + ln(1 / p) draws on average.
        """
        random = np.random.default_rng([self._entropy, choice])
        weights = self._weights(logits)
        nucleus = self._top_p * _block_sums(weights).sum() if self._top_p < 1 else None
        if self._min_p:
            weights *= weights >= self._min_p
        sums = _block_sums(weights)
        while True:
            block = _gumbel_max(sums, random)
            place = _gumbel_max(weights[block * _BLOCK : (block + 1) * _BLOCK], random)
            token = block * _BLOCK + place
            if nucleus is None:
                return token
            before, after, own = weights[:token], weights[token:], weights[token]
            before *= before >= own  # of equal ones, the earlier counts as the likelier
            after *= after > own
            if not (likelier := (sums := _block_sums(weights)).sum()) >= nucleus or not likelier:
                return token

    def _weights(self, logits: np.ndarray) -> np.ndarray:
        """In whole blocks, with 0 beyond top-k. The largest is 1."""
        weights = np.zeros(-(-len(logits) // _BLOCK) * _BLOCK, np.float32)
        if 0 < self._top_k < len(logits):
            tokens = most_likely(logits, self._top_k)
            weights[tokens] = self._exp(logits[tokens], np.empty(len(tokens), np.float32))
        else:
            self._exp(logits, weights[: len(logits)])
        return weights

    def _exp(self, logits: np.ndarray, out: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            np.subtract(logits, logits.max(), out=out)
            out *= self._scale
        if out.min() < _MIN_EXPONENT:
            np.maximum(out, _MIN_EXPONENT, out=out)
        return np.exp(out, out=out)
