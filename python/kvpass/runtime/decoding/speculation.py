"""Speculative decoding: chooses the draft length that is fastest at the recent acceptance rate.

All costs are in decode steps of the target. None is timed, so that a seeded run repeats exactly.
"""

from collections.abc import Callable
from itertools import accumulate, takewhile

from kvpass.runtime.decoding.drafters import Drafter

_LONGEST_DRAFT = 11  # with the token before it, whole tiles of the kernels
_TOKEN_COST = 0.1  # of checking a drafted token; a call with several tokens costs that once more
# The rate is a running average, which returns to the prior while nothing is drafted. So a drafter that was
# given up is tried again from time to time.
_PRIOR_RATE, _DECAY = 0.75, 0.95


def best_length(rate: float, step_cost: float, most: int) -> int:
    """The one that gives the most tokens for its cost, if each is accepted with probability `rate`."""
    expected_tokens = accumulate(rate**length for length in range(most + 1))
    speeds = [
        tokens / (1 + length * (step_cost + _TOKEN_COST) + bool(length) * _TOKEN_COST)
        for length, tokens in enumerate(expected_tokens)
    ]
    return speeds.index(max(speeds))


class Speculation:
    def __init__(self, drafter: Drafter, is_usable: Callable[[int], bool]) -> None:
        self._drafter, self._is_usable = drafter, is_usable
        self._checked = self._accepted = 0.0  # counts of tokens, which decay at each step

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """At most `most` tokens to follow `tokens`. Any drafter is tried once, whatever it costs."""
        if (most := min(most, _LONGEST_DRAFT)) < 1:
            return []
        rate = (self._accepted + _PRIOR_RATE) / (self._checked + 1)
        length = best_length(rate, self._drafter.step_cost, most) or int(not self._checked)
        return list(takewhile(self._is_usable, self._drafter.draft(tokens, length)[:most])) if length else []

    def update(self, drafted: int, accepted: int) -> None:
        """After each step. The tokens after a rejected one say nothing of the rate."""
        self._checked = self._checked * _DECAY + min(accepted + 1, drafted)
        self._accepted = self._accepted * _DECAY + accepted

    def close(self) -> None:
        self._drafter.close()
