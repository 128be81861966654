"""A sequence without end, as in StreamingLLM: the cache keeps its first few tokens and its latest.

Attention sees only the distances between positions. So the latest tokens keep theirs, and their keys move
down the cache bit for bit; the first few, which depend on nothing else, are run again just before them.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.batch import Batch
from kvpass.runtime.sequence import Sequence

if TYPE_CHECKING:
    from kvpass.runtime.model import Model

# An eviction copies the whole cache, so each makes room for this share of it.
_EVICTED_SHARE = 1 / 16


class SinkSequence(Sequence):
    """Its length counts the evicted tokens too; `_tokens` are those in the cache."""

    def __init__(self, model: "Model", slot: int, sink_tokens: int) -> None:
        super().__init__(model, slot)
        self._sinks = whole_number(sink_tokens, "--sink-tokens", 0, model.context - 2)
        if not model._interface.largest_shift:
            raise KVPassError(
                "--sink-tokens needs positions that can be shifted, as RoPE's can, and this model's cannot"
            )
        self._block = max(int((model.context - self._sinks) * _EVICTED_SHARE), 1)
        self._is_in_call = False  # which has its rollback already

    def truncate(self, keep: int) -> None:
        with self._model._using(self):
            keep = whole_number(keep, "the number of tokens to keep", 0, len(self))
            if keep == 0:
                self._evicted = self._shift = 0
            elif self._evicted:
                # What is gone cannot be run again.
                least = self._evicted + max(self._model.context - self._block, self._floor)
                if keep < min(least, len(self)):
                    raise KVPassError(
                        f"cannot crop back past an eviction: keep at least {least} tokens, or none"
                    )
            super().truncate(keep)

    def _run(self, new: list[int], wanted: int, greedy: bool = False) -> np.ndarray:
        """In pieces that end where the cache is full, so that evictions do not depend on the calls."""
        results = []
        with self._model._using(self):
            roll_back, self._is_in_call = self._rollback_for(len(new)), True
            try:
                while new:
                    room = self._model.context - len(self._tokens) or self._block
                    piece, new = new[:room], new[room:]
                    results.append(super()._run(piece, min(max(wanted - len(new), 0), len(piece)), greedy))
            except BaseException:
                if roll_back:
                    roll_back()
                raise
            finally:
                self._is_in_call = False
        return np.concatenate(results)

    def _rollback_for(self, count: int) -> Callable[[], None] | None:
        """What has been evicted cannot be run again, so a call that overwrites rows first copies them."""
        evicts = len(self._tokens) + count > self._model.context
        turns_ring = self._evicted and self._model._interface.ring and count > 1
        if self._is_in_call or not (evicts or turns_ring):
            return None
        state = list(self._tokens), self._floor, self._evicted, self._shift
        stored, snapshot = self._stored, self._model._store.snapshot(self._slot)

        def roll_back() -> None:
            self._stored = 0  # so that the tokens held are run again if this ends early
            self._tokens, self._floor, self._evicted, self._shift = state
            self._model._store.put_back(self._slot, snapshot)
            self._stored = stored

        return roll_back

    def _check_room(self, count: int) -> None:
        """There always is room."""

    def _join(self, batch: Batch, new: list[int], wanted: int) -> None:
        if len(self._tokens) == self._model.context:
            self._evict()
        super()._join(batch, new, wanted)

    def _evict(self) -> None:
        model, sinks, block, slot = self._model, self._sinks, self._block, self._slot
        store, latest = model._store, range(sinks + block, model.context)
        del self._tokens[sinks : sinks + block]
        self._evicted += block
        self._shift += block
        self._floor = max(self._floor - block, 0)
        self._stored = 0  # so that the tokens held are run again if this ends early
        if self._shift > model._interface.largest_shift:
            self._shift = 0  # angles would lose too much precision
            return

        rings = {}  # these wait, as running the sinks takes rows that hold the latest tokens
        for layer in store.layers:
            if store.ring_window(layer):
                rings[layer] = store.read(slot, layer, latest)
            else:
                store.write(slot, layer, sinks, store.read(slot, layer, latest))
        if sinks:
            batch = model._new_batch()
            batch.add(self._tokens[:sinks], slot, 0, self._shift, 0)
            model._run(batch)
        for layer, states in rings.items():
            first = store.read(slot, layer, range(sinks))
            store.write(slot, layer, 0, {part: np.hstack([first[part], states[part]]) for part in states})
        self._stored = len(self._tokens)
