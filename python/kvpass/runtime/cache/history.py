"""A sequence's tokens, and how many of them its slot holds."""

from dataclasses import dataclass, field

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.cache.slots import Slot
from kvpass.runtime.cache.store import CacheStore, LayerRows

# An eviction copies the whole cache, so each makes room for this share of it.
_EVICTED_SHARE = 1 / 16


def common_length(first: list[int], second: list[int]) -> int:
    if first[: len(second)] == second[: len(first)]:  # the usual case, at C's speed
        return min(len(first), len(second))
    return next(at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)


@dataclass(frozen=True)
class HostCopy:
    """A sequence's tokens and cache, as plain arrays."""

    tokens: list[int]
    min_rollback_length: int
    layers: list[LayerRows]  # a sliding layer has only the last tokens
    evicted: int = 0
    shift: int = 0
    states: dict[int, list[np.ndarray]] = field(default_factory=dict)  # snapshots by length

    def first(self, count: int) -> "HostCopy":
        dropped = len(self.tokens) - count
        layers = [
            {part: each[:, : max(each.shape[1] - dropped, 0)] for part, each in rows.items()}
            for rows in self.layers
        ]
        earlier = {length: each for length, each in self.states.items() if length <= count}
        return HostCopy(self.tokens[:count], self.min_rollback_length if count else 0, layers, states=earlier)


class History:
    """`len` counts the tokens that were evicted under `sinks` too; `tokens` lacks them."""

    def __init__(self, slot: Slot, store: CacheStore, context: int, sinks: int | None, owner: object) -> None:
        self.slot, self._store, self._context = slot, store, context
        self.tokens: list[int] = []
        self.stored = 0  # the leading tokens whose keys and values have been written
        self.is_closed = False
        self.owner = owner  # the scheduler, if that must close it after an interrupt
        self.sinks = sinks  # attention sinks: a full context keeps these, and evicts the oldest others
        self.salt: str | None = None  # only histories with the same salt share prefixes
        self.eviction_size = max(int((context - (sinks or 0)) * _EVICTED_SHARE), 1)
        self.evicted = self.shift = 0  # a token's position is its index + shift

    def __len__(self) -> int:
        return self.evicted + len(self.tokens)

    @property
    def must_evict(self) -> bool:
        return self.sinks is not None and len(self.tokens) == self._context

    @property
    def room(self) -> int:
        """How many tokens the next call can add, after `pop_uncached`."""
        return min(self.slot.room(self.stored), self._context - self.stored)

    def truncate(self, keep: int) -> None:
        keep = whole_number(keep, "the number of tokens to keep", 0, len(self))
        if keep == 0:
            self.evicted = self.shift = 0
        elif self.evicted:  # what is gone cannot be run again
            least = self.evicted + max(self._context - self.eviction_size, self.slot.min_rollback_length)
            if keep < min(least, len(self)):
                raise KVPassError(f"cannot crop back past an eviction: keep at least {least} tokens, or none")
        del self.tokens[keep - self.evicted :]
        self.limit_stored(len(self.tokens))

    def crop_to(self, tokens: list[int], wanted: int = 1) -> list[int]:
        """Keeps what it shares with `tokens`. Gives the rest, and at least the last `wanted`."""
        self.truncate(min(common_length(self.tokens, tokens), max(len(tokens) - wanted, 0)))
        if self.slot.state:
            self.slot.state.plan_snapshots(len(tokens) - 1, len(self))
        return tokens[len(self) :]

    def limit_stored(self, count: int) -> None:
        """Frees the pages of later tokens, also those reserved for a call that failed."""
        self.stored = min(self.stored, count)
        self.slot.crop(self.stored)

    def pop_uncached(self) -> list[int]:
        """Removes and gives the last tokens whose pages or state are lost. They must be run again."""
        if state := self.slot.state:
            if (length := state.nearest(self.stored)) < self.stored:
                self.limit_stored(length)
            state.roll_back(length)
        if not self.slot.reacquire(self.stored):
            self.limit_stored(0)
        lost = self.tokens[self.stored :]
        del self.tokens[self.stored :]
        return lost

    def commit(self, new: list[int]) -> None:
        self.tokens += new
        self.stored = len(self.tokens)
        self.slot.slide(self.stored)

    def copy_to_host(self) -> HostCopy:
        """All tokens must be stored."""
        min_rollback_length, layers = self.slot.min_rollback_length, []
        for layer in self._store.layers:
            first = min(self._store.first_seen(layer, min_rollback_length), self.stored)
            layers.append(self._store.read(self.slot, layer, range(first, self.stored)))
        pages = self.slot.state.worth_saving() if self.slot.state else {}
        states = {length: self._store.read_state(page.number) for length, page in pages.items()}
        return HostCopy(list(self.tokens), min_rollback_length, layers, self.evicted, self.shift, states)

    def load(self, copy: HostCopy) -> None:
        """If this is interrupted, the tokens count as uncached, and are run again."""
        self.limit_stored(0)
        self.tokens, self.evicted, self.shift = list(copy.tokens), copy.evicted, copy.shift
        try:
            self.slot.min_valid_length = copy.min_rollback_length
            self.slot.allocate(len(self.tokens))
            for layer, rows in enumerate(copy.layers):
                self._store.write(self.slot, layer, len(self.tokens), rows)
            for length, arrays in sorted(copy.states.items()):
                assert self.slot.state is not None
                with self.slot.state.restoring(length) as page:
                    self._store.write_state(page, arrays)
        except BaseException:
            self.limit_stored(0)
            raise
        self.stored = len(self.tokens)
