"""The flat batch of tokens that one call of the module takes."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import ImageToken


class Inputs(NamedTuple):
    """The arguments of the module's `forward`."""

    tokens: Sequence[int]
    slots: Sequence[int]
    indices: Sequence[int]
    positions: Sequence[int]
    rows: Sequence[int]


def is_step(inputs: Inputs) -> bool:
    """Whether it is a decode step of one token."""
    return len(inputs.tokens) == len(inputs.rows) == 1 and not isinstance(inputs.tokens[0], ImageToken)


def argmax_if_finite(logits: np.ndarray) -> np.ndarray:
    """Each row's greedy token, or -1 if its logits are not numbers."""
    tokens: np.ndarray = logits.argmax(-1)
    for row in range(len(tokens)):
        if not math.isfinite(logits.item(row, tokens.item(row))):  # argmax stops at a NaN
            tokens[row] = -1
    return tokens


class NotFiniteError(KVPassError):
    def __init__(self, slots: Collection[int], whose: str = "the") -> None:
        super().__init__(
            f"{whose} logits are not numbers; if the cache's type overflowed, export with --kv-dtype f32"
        )
        self.slots = set(slots)


class Batch:
    """An overflow is stored as a NaN, which reaches the logits of each token that sees it.

    So in every run of `window` tokens, which is the model's shortest, the last one's logits are checked.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self.tokens: list[int] = []
        self.slots: list[int] = []
        self.indices: list[int] = []
        self.positions: list[int] = []
        self.rows: list[int] = []  # the tokens whose logits are computed, to be checked or given
        self.wanted: list[int] = []  # which of the rows are given
        self.inputs = Inputs(self.tokens, self.slots, self.indices, self.positions, self.rows)

    def add(self, tokens: Sequence[int], slot: int, index: int, position: int, wanted: int) -> None:
        """Consecutive tokens of one sequence. The logits of the last `wanted` will be given."""
        start = len(self.tokens)
        self.tokens += tokens
        self.slots += [slot] * len(tokens)
        self.indices += range(index, index + len(tokens))
        self.positions += range(position, position + len(tokens))
        end = len(self.tokens)
        first = end - max(wanted, 1)
        self.rows += [*range(start + self._window - 1, first, self._window), *range(first, end)]
        self.wanted += range(len(self.rows) - wanted, len(self.rows))

    def wanted_of(self, results: np.ndarray) -> np.ndarray:
        """Checks each row's logits, or its greedy token, which is -1 if those were not numbers."""
        if results.ndim == 1:
            faulty = [row for row, token in enumerate(results.tolist()) if token < 0]
        else:
            faulty = np.flatnonzero(~np.isfinite(results.max(-1))).tolist()  # max propagates NaN
        if faulty:
            raise NotFiniteError([self.slots[self.rows[row]] for row in faulty])
        return results if len(self.wanted) == len(results) else results[self.wanted]
