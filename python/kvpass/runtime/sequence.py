"""One sequence's place in the module's cache."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

import numpy as np

from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.batch import Batch
from kvpass.runtime.cache_file import save_cache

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
        self._evicted = self._shift = 0  # only with sink tokens; the shift is from an index to its position

    def __len__(self) -> int:
        return self._evicted + len(self._tokens)

    def extend(self, ids: Iterable[int], *, all_logits: bool = False) -> np.ndarray:
        """Appends tokens. Gives the last one's logits, [vocab], or with `all_logits` [len(ids), vocab]."""
        tokens = self._model._token_ids(ids)
        logits = self._run(tokens, len(tokens) if all_logits else 1)
        return logits if all_logits else logits[0]

    def truncate(self, keep: int) -> None:
        """Forgets all but the first `keep` tokens."""
        with self._model._using(self):
            keep = whole_number(keep, "the number of tokens to keep", 0, len(self))
            del self._tokens[keep - self._evicted :]
            self._stored = min(self._stored, len(self._tokens))

    def drop(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        with self._model._using(self):
            self.truncate(len(self) - whole_number(count, "the number of tokens to drop", 0, len(self)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokens, keys and values to a safetensors file, for `Model.restore`."""
        with self._model._using(self):
            if self._evicted:
                raise KVPassError("a sequence that has evicted tokens cannot be saved")
            if self._stored < max(self._floor, len(self._tokens)):
                self._model._append([(self, [], 0)])
            save_cache(self, file_path(path, "a saved cache"))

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

    def _run(self, new: list[int], wanted: int, greedy: bool = False) -> np.ndarray:
        """Appends `new`, and gives the logits of its last `wanted` tokens; if `greedy`, their best tokens."""
        return self._model._append([(self, new, wanted)], greedy)

    def _check_room(self, count: int) -> None:
        self._model._check_room(len(self), count)

    def _join(self, batch: Batch, new: list[int], wanted: int) -> None:
        """Adds `new` to the batch, after any of the sequence's tokens that the cache has lost."""
        if self._stored < self._floor:
            self._stored = self._floor = 0
        start = self._stored
        batch.add(self._tokens[start:] + new, self._slot, start, start + self._shift, wanted)
        self._note_writing(len(self._tokens) + len(new))  # a call that fails may have written all the same

    def _note_writing(self, end: int) -> None:
        interface = self._model._interface
        if 0 < interface.ring < end:
            self._floor = max(self._floor, end - interface.ring_slack - 1)

    def _held_in(self, layer: int) -> range:
        """The indices whose keys and values the layer still has."""
        window = self._model._store.ring_window(layer)
        return range(min(max(self._floor + 1 - window, 0), self._stored) if window else 0, self._stored)

    def _rollback_for(self, count: int) -> Callable[[], None] | None:
        """What undoes a failed call of `count` tokens, where leaving the length as it was is not enough."""
        return None

    def _scrub(self) -> None:
        """After an overflow. Kernels read ring rows beside the window too, and a weight of 0 keeps a NaN."""
        store = self._model._store
        for layer in filter(store.ring_window, store.layers):
            held = self._held_in(layer)
            store.write(self._slot, layer, held.start, store.read(self._slot, layer, held))

    def _commit(self, new: list[int]) -> None:
        self._tokens += new
        self._stored = len(self._tokens)
