"""A sequence's tokens, and how many of them its slot holds."""

from dataclasses import dataclass, field

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.cache.slots import Slot
from kvpass.runtime.cache.store import CacheStore, States

# An eviction copies the whole cache, so each makes room for this share of it.
_EVICTED_SHARE = 1 / 16


def common_length(first: list[int], second: list[int]) -> int:
    if first[: len(second)] == second[: len(first)]:  # the usual case, at C's speed
        return min(len(first), len(second))
    return next(at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)


@dataclass(frozen=True)
class Snapshot:
    """A sequence in the host's memory."""

    tokens: list[int]
    floor: int
    layers: list[States]  # each of the last few tokens, or of all
    evicted: int = 0
    shift: int = 0
    states: dict[int, list[np.ndarray]] = field(default_factory=dict)  # by length, of each recurrent op

    def first(self, count: int) -> "Snapshot":
        dropped = len(self.tokens) - count
        layers = [
            {part: each[:, : max(each.shape[1] - dropped, 0)] for part, each in states.items()}
            for states in self.layers
        ]
        earlier = {length: each for length, each in self.states.items() if length <= count}
        return Snapshot(self.tokens[:count], self.floor if count else 0, layers, states=earlier)


class History:
    """Its length counts evicted tokens too; `tokens` are the others."""

    def __init__(self, slot: Slot, store: CacheStore, context: int, sinks: int | None, owner: object) -> None:
        self.slot, self._store, self._context = slot, store, context
        self.tokens: list[int] = []
        self.stored = 0  # the leading tokens whose keys and values have been written
        self.is_closed = False
        self.owner = owner  # who must close it, if no object does so by going away
        self.sinks = sinks  # with these, a full context evicts the oldest others
        self.salt: str | None = None  # it shares prefixes only with those of the same
        self.block = max(int((context - (sinks or 0)) * _EVICTED_SHARE), 1)
        self.evicted = self.shift = 0  # the shift is from an index to its position

    def __len__(self) -> int:
        return self.evicted + len(self.tokens)

    @property
    def must_evict(self) -> bool:
        return self.sinks is not None and len(self.tokens) == self._context

    @property
    def room(self) -> int:
        """How many tokens the next call can add, after `recall`."""
        return min(self.slot.room(self.stored), self._context - self.stored)

    def truncate(self, keep: int) -> None:
        keep = whole_number(keep, "the number of tokens to keep", 0, len(self))
        if keep == 0:
            self.evicted = self.shift = 0
        elif self.evicted:  # what is gone cannot be run again
            least = self.evicted + max(self._context - self.block, self.slot.floor)
            if keep < min(least, len(self)):
                raise KVPassError(f"cannot crop back past an eviction: keep at least {least} tokens, or none")
        del self.tokens[keep - self.evicted :]
        self.keep_stored(len(self.tokens))

    def crop_to(self, tokens: list[int], wanted: int = 1) -> list[int]:
        """Keeps what it shares with `tokens`. Gives the rest, and at least the last `wanted`."""
        self.truncate(min(common_length(self.tokens, tokens), max(len(tokens) - wanted, 0)))
        if self.slot.state:
            self.slot.state.expect(len(tokens) - 1, len(self))
        return tokens[len(self) :]

    def keep_stored(self, count: int) -> None:
        """Frees the pages of later tokens, also those reserved for a call that failed."""
        self.stored = min(self.stored, count)
        self.slot.crop(self.stored)

    def recall(self) -> list[int]:
        """Takes off the last tokens that the cache has lost, and gives them, to be run again."""
        if state := self.slot.state:
            if (length := state.nearest(self.stored)) < self.stored:
                self.keep_stored(length)
            state.recall(length)
        if not self.slot.recall(self.stored):
            self.keep_stored(0)
        lost = self.tokens[self.stored :]
        del self.tokens[self.stored :]
        return lost

    def commit(self, new: list[int]) -> None:
        self.tokens += new
        self.stored = len(self.tokens)
        self.slot.slide(self.stored)

    def snapshot(self) -> Snapshot:
        """All tokens must be stored."""
        floor, layers = self.slot.floor, []
        for layer in self._store.layers:
            first = min(self._store.first_seen(layer, floor), self.stored)
            layers.append(self._store.read(self.slot, layer, range(first, self.stored)))
        pages = self.slot.state.worth_saving() if self.slot.state else {}
        states = {length: self._store.read_state(page.number) for length, page in pages.items()}
        return Snapshot(list(self.tokens), floor, layers, self.evicted, self.shift, states)

    def load(self, snapshot: Snapshot) -> None:
        """If this ends early, the tokens are run again."""
        self.keep_stored(0)
        self.tokens, self.evicted, self.shift = list(snapshot.tokens), snapshot.evicted, snapshot.shift
        try:
            self.slot.written_floor = snapshot.floor
            self.slot.allocate(len(self.tokens))
            for layer, states in enumerate(snapshot.layers):
                self._store.write(self.slot, layer, len(self.tokens), states)
            for length, arrays in sorted(snapshot.states.items()):
                assert self.slot.state is not None
                with self.slot.state.restoring(length) as page:
                    self._store.write_state(page, arrays)
        except BaseException:
            self.keep_stored(0)
            raise
        self.stored = len(self.tokens)
