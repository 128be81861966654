"""One sequence's place in the module's cache."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import numpy as np

from kvpass.runtime.arguments import whole_number
from kvpass.runtime.batch import Batch

if TYPE_CHECKING:
    from kvpass.runtime.model import Model


def common_length(first: list[int], second: list[int]) -> int:
    if first[: len(second)] == second[: len(first)]:  # the usual case, at C's speed
        return min(len(first), len(second))
    return next(at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)


class Sequence:
    """Made by `Model.new_sequence`. The cache is the module's, so forgetting tokens moves no data."""

    def __init__(self, model: "Model", slot: int) -> None:
        self._model = model
        self._slot = slot
        self._tokens: list[int] = []
        self._stored = 0  # the leading tokens whose keys and values have been written
        self._floor = 0  # to go on from a shorter length takes rows that a ring has written over

    def __len__(self) -> int:
        return len(self._tokens)

    def extend(self, ids: Iterable[int], *, all_logits: bool = False) -> np.ndarray:
        """Appends tokens. Gives the last one's logits, [vocab], or with `all_logits` [len(ids), vocab]."""
        tokens = self._model._token_ids(ids)
        logits = self._model._append([(self, tokens, len(tokens) if all_logits else 1)])
        return logits if all_logits else logits[0]

    def truncate(self, keep: int) -> None:
        """Forgets all but the first `keep` tokens."""
        with self._model._using(self):
            del self._tokens[whole_number(keep, "the number of tokens to keep", 0, len(self)) :]
            self._stored = min(self._stored, len(self._tokens))

    def drop(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        with self._model._using(self):
            self.truncate(len(self) - whole_number(count, "the number of tokens to drop", 0, len(self)))

    def close(self) -> None:
        """Frees the slot for another sequence."""
        self._model._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _crop_to(self, tokens: list[int], wanted: int = 1) -> list[int]:
        """Keeps what the sequence shares with `tokens`. Gives the rest, and at least the last `wanted`."""
        self.truncate(min(common_length(self._tokens, tokens), max(len(tokens) - wanted, 0)))
        return tokens[len(self) :]

    def _join(self, batch: Batch, new: list[int], wanted: int) -> None:
        """Adds `new` to the batch, after any of the sequence's tokens that the cache has lost."""
        if self._stored < self._floor:
            self._stored = self._floor = 0
        batch.add(self._tokens[self._stored :] + new, self._slot, self._stored, self._stored, wanted)
        # Before the call, because one that fails may have written all the same.
        interface, end = self._model._interface, len(self._tokens) + len(new)
        if 0 < interface.ring < end:
            self._floor = max(self._floor, end - interface.ring_slack - 1)

    def _commit(self, new: list[int]) -> None:
        self._tokens += new
        self._stored = len(self._tokens)
