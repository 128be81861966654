"""Decides how many tokens to draft, from what drafts cost and how they have fared.

All costs are in decode steps of the target. None is timed, so that a seeded run repeats exactly.
"""

from collections.abc import Callable
from itertools import accumulate, takewhile
from operator import mul

from kvpass.runtime.decoding.drafters import Drafter, Guess

_LONGEST_DRAFT = 11  # with the token before it, whole tiles of the kernels

_CALL_COST = 0.1  # of a call that takes several tokens and not one
_TOKEN_COST = 0.1  # of each further token in it
_MARGIN = 1.2  # a guess must repay its cost this many times, as the time could have gone to a surer one

# A drafter that does not pay is still tried: a few times at first, and then for a share of the time.
_FIRST_TRIALS = 3
_TRIAL_SHARE = 0.04

_MEMORY = 0.97  # how much of the record outlasts each checked guess
_FIRST_RATE, _FIRST_WEIGHT = 0.7, 2.0  # taken on trust, as if from this many guesses
_BEST_CHANCE = 0.98


class Speculation:
    def __init__(self, drafter: Drafter, is_usable: Callable[[int], bool]) -> None:
        self._drafter, self._is_usable = drafter, is_usable
        self._checked = self._right = self._promised = 0.0  # recent guesses, the right ones, their chances
        self._trial_cost = drafter.step_cost + _CALL_COST + _TOKEN_COST
        self._credit = _FIRST_TRIALS * self._trial_cost
        self._reading_cost = 0.0  # of the tokens that have come since the drafter last ran
        self._draft: list[Guess] = []

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """At most `most` tokens to follow `tokens`. Answer with `learn`."""
        most = min(most, _LONGEST_DRAFT)
        least = int(self._credit >= self._trial_cost + self._reading_cost)
        rate = (self._right + _FIRST_RATE * _FIRST_WEIGHT) / (self._checked + _FIRST_WEIGHT)
        step_cost, drafts = self._drafter.step_cost, self._drafter.drafts(tokens)
        draft: list[Guess] = []
        for step in range(most):
            cost = step_cost + _TOKEN_COST + (0 if draft else _CALL_COST)
            if step >= least and self._reaches(draft)[-1] * rate < _MARGIN * cost:
                break
            if (longer := next(drafts, None)) is None:
                break
            self._credit -= step_cost + self._reading_cost
            self._reading_cost = 0.0
            draft = list(takewhile(lambda guess: self._is_usable(guess.token), longer))
            if len(draft) < len(longer):
                break
        worth_checking = sum(reach >= _MARGIN * _TOKEN_COST for reach in self._reaches(draft)[1:])
        self._draft = draft[: min(max(worth_checking, least), most)]
        return [guess.token for guess in self._draft]

    def learn(self, accepted: int) -> None:
        """The first `accepted` tokens of the last proposal were right."""
        for number, guess in enumerate(self._draft[: accepted + 1]):
            self._checked = self._checked * _MEMORY + 1
            self._right = self._right * _MEMORY + (number < accepted)
            self._promised = self._promised * _MEMORY + guess.chance
        gain = accepted - _CALL_COST - _TOKEN_COST * len(self._draft) if self._draft else 0
        self._reading_cost += self._drafter.step_cost * _TOKEN_COST
        most_credit = _FIRST_TRIALS * self._trial_cost + self._reading_cost
        self._credit = min(self._credit + gain + _TRIAL_SHARE, most_credit)

    def close(self) -> None:
        self._drafter.close()

    def _reaches(self, draft: list[Guess]) -> list[float]:
        """The chances that the first 0, 1, 2, ... guesses are all right."""
        trust = (self._right + _FIRST_WEIGHT) / (self._promised + _FIRST_WEIGHT)
        chances = (min(guess.chance * trust, _BEST_CHANCE) for guess in draft)
        return list(accumulate(chances, mul, initial=1.0))
