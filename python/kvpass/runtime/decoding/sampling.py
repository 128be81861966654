"""Chooses the next token from logits."""

import sys
from collections import deque
from functools import cached_property

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number

_FIRST_GUESS_AT_NUCLEUS, _GROWTH_OF_GUESS = 256, 8
_GROUPS_FOR_EACH_WANTED = 8
_NOISE_STEP = 2.0**-32
_NUMBER = (int, float, np.floating)


def _most_likely(weights: np.ndarray, count: int) -> np.ndarray:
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


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The indices of the fewest weights that hold that share of their sum."""
    needed, count = share * weights.sum(dtype=np.float64), _FIRST_GUESS_AT_NUCLEUS
    while True:
        largest = _most_likely(weights, count)
        sums = np.cumsum(weights[largest], dtype=np.float64)
        if sums[-1] >= needed or count >= len(weights):
            return largest[: np.searchsorted(sums, needed) + 1]
        count *= _GROWTH_OF_GUESS


def _gumbel_scores(weights: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Each weight over an exponential variate, which is made of its 32 random bits."""
    scores: np.ndarray = weights / -np.log(1 - (noise + 0.5) * _NOISE_STEP)
    return scores


class Sampler:
    """Temperature, then top-k, then top-p, in transformers' order. A temperature of 0 is greedy.

    Without a temperature, it is greedy unless top-k or top-p is given.

    It samples by the Gumbel-max trick: the best of each token's weight over its own exponential noise. A
    draft model shares the noise, so it mostly finds the same token, without having any say in it.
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
        tokens, weights, noise = self._candidates(logits, 0)
        self._noises.popleft()
        # -log(1 - u) is at least u, which rules out nearly every token without taking a logarithm.
        likeliest = weights.argmax()
        bar = _gumbel_scores(weights[likeliest], noise[likeliest]) * _NOISE_STEP / 2
        rivals = np.flatnonzero(~(weights < noise.astype(np.float32) * np.float32(bar)))
        return int(tokens[rivals[_gumbel_scores(weights[rivals], noise[rivals]).argmax()]])

    def foresee(self, logits: np.ndarray, ahead: int) -> tuple[int, float]:
        """What `choose` would make of `logits` after `ahead` other choices, and how clearly, up to 1."""
        if self._temperature == 0:
            return int(logits.argmax()), float(1 / np.exp(logits - logits.max()).sum())
        tokens, weights, noise = self._candidates(logits, ahead)
        scores = _gumbel_scores(weights, noise)
        return int(tokens[scores.argmax()]), float(scores.max() / scores.sum())

    def _candidates(
        self, logits: np.ndarray, ahead: int
    ) -> tuple[np.ndarray | range, np.ndarray, np.ndarray]:
        """The tokens that top-k and top-p leave, their weights, and their noise."""
        while len(self._noises) <= ahead:
            self._noises.append(self._random.bit_generator.random_raw(len(logits) // 2 + 1).view(np.uint32))
        noise = self._noises[ahead][: len(logits)]
        if self._top_k:
            tokens = _most_likely(logits, self._top_k)
            weights = self._weights(logits[tokens])
            kept = _nucleus(weights, self._top_p) if self._top_p < 1 else slice(None)
            return tokens[kept], weights[kept], noise[tokens[kept]]
        weights = self._weights(logits)
        if self._top_p < 1:
            tokens = _nucleus(weights, self._top_p)
            return tokens, weights[tokens], noise[tokens]
        return range(len(logits)), weights, noise

    def _weights(self, logits: np.ndarray) -> np.ndarray:
        """Divides in f64, as a temperature may be beyond f32's range. `exp` is many times as fast in f32."""
        with np.errstate(over="ignore"):
            exponents = ((logits - logits.max()).astype(np.float64) / self._temperature).astype(np.float32)
        weights: np.ndarray = np.exp(exponents, out=exponents)
        return weights
