"""One sequence in the module's cache, for callers that choose their own tokens."""

import os
import weakref
from collections.abc import Iterable
from typing import Self

import numpy as np

from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.runtime.arguments import token_ids, whole_number
from kvpass.runtime.cache.appending import append, rerun_uncached
from kvpass.runtime.cache.cache import Cache, Run
from kvpass.runtime.cache.history import History
from kvpass.runtime.cache.saved_file import save_cache


class Sequence:
    """Made by `Model.new_sequence`. Garbage collection closes it too."""

    def __init__(self, cache: Cache, history: History, owner: object) -> None:
        self._cache, self.history = cache, history
        self._owner = owner  # keeps the model alive
        self._close = weakref.finalize(self, cache.close_later, history)

    def __len__(self) -> int:
        return len(self.history)

    def extend(self, ids: Iterable[int], *, all_logits: bool = False) -> np.ndarray:
        """Appends tokens. Gives the last one's logits, [vocab], or with `all_logits` [len(ids), vocab]."""
        tokens = token_ids(ids, self._cache.manifest.interface.vocab_size)
        logits = self.run(tokens, len(tokens) if all_logits else 1)
        return logits if all_logits else logits[0]

    def run(self, tokens: list[int], wanted: int, greedy: bool = False) -> np.ndarray:
        """Appends checked tokens. Gives the last `wanted` logits; if `greedy`, their best tokens."""
        with self._cache.lock.held():
            return append(self._cache, [Run(open_history(self._cache, self), tokens, wanted)], greedy)

    def fork(self) -> "Sequence":
        """Another sequence with the same tokens. They share every page until one of them writes to it."""
        with self._cache.lock.held():
            rerun_uncached(self._cache, open_history(self._cache, self))
            return Sequence(self._cache, self._cache.fork(self.history), self._owner)

    def truncate(self, keep: int) -> None:
        """Forgets all but the first `keep` tokens."""
        with self._cache.lock.held():
            open_history(self._cache, self).truncate(keep)

    def drop(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        with self._cache.lock.held():
            history = open_history(self._cache, self)
            history.truncate(len(self) - whole_number(count, "the number of tokens to drop", 0, len(self)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokens, keys and values to a safetensors file, for `Model.restore`."""
        with self._cache.lock.held():
            if open_history(self._cache, self).evicted:
                raise KVPassError("a sequence that has evicted tokens cannot be saved")
            rerun_uncached(self._cache, self.history)
            save_cache(self.history.copy_to_host(), self._cache.manifest, file_path(path, "a saved cache"))

    def close(self) -> None:
        """Frees its slot and its pages for other sequences."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_history(cache: Cache, sequence: object) -> History:
    if not isinstance(sequence, Sequence) or not cache.owns(sequence.history):
        raise KVPassError("the sequence is closed, or belongs to another model")
    return sequence.history
