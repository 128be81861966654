"""One sequence's place in the module's cache."""

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kvpass.errors import KVPassError

if TYPE_CHECKING:
    from kvpass.runtime.model import Model


def whole_number(value: Any, what: str, lowest: int, highest: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < lowest or (highest is not None and number > highest):
        allowed = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"
        raise KVPassError(f"{what} must be a whole number {allowed}, not {value!r:.40}")
    return number


class Sequence:
    """Made by `Model.new_sequence`. The cache is the module's, so forgetting tokens moves no data."""

    def __init__(self, model: "Model", slot: int) -> None:
        self._model = model
        self._slot = slot
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def extend(self, ids: Iterable[int], *, all_logits: bool = False) -> np.ndarray:
        """Appends tokens. Gives the last one's logits, [vocab], or with `all_logits` [len(ids), vocab]."""
        logits = self._model._append([self], [ids], all_logits)
        return logits if all_logits else logits[0]

    def truncate(self, keep: int) -> None:
        """Forgets all but the first `keep` tokens."""
        with self._model._using(self):
            self._length = whole_number(keep, "the number of tokens to keep", 0, self._length)

    def drop(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        with self._model._using(self):
            self._length -= whole_number(count, "the number of tokens to drop", 0, self._length)

    def close(self) -> None:
        """Frees the slot for another sequence."""
        self._model._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
