"""A loaded model's cache: its slots, its pools, and the calls that write to them."""

from collections import deque
from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from kvpass.artifact.manifest import Manifest
from kvpass.cache_spec import bytes_per_device
from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.cache.history import History
from kvpass.runtime.cache.pages import PagePool
from kvpass.runtime.cache.prefixes import Prefix, PrefixIndex, PrefixKey
from kvpass.runtime.cache.slots import FixedSlot, PagedSlot
from kvpass.runtime.cache.state_pool import StatePool
from kvpass.runtime.cache.store import CacheStore
from kvpass.runtime.device.batch import Batch, NotFiniteError
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.device.lock import EngineLock
from kvpass.runtime.device.sizes import Sizes, way_to_more_context


class ContextFullError(KVPassError):
    pass


class Run(NamedTuple):
    history: History
    tokens: list[int]
    wanted: int  # how many of the last tokens need logits


def _state_pages_wanted(histories: Iterable[History]) -> int:
    return sum(state.needs_page for each in histories if (state := each.slot.state))


class Cache:
    """Every method but `close_later` needs `lock` held."""

    def __init__(self, engine: Engine, manifest: Manifest, sizes: Sizes) -> None:
        self.manifest, self.context, self.slots = manifest, sizes.context, sizes.slots
        self.lock, self.store = EngineLock(), CacheStore(engine, manifest)
        self._engine = engine
        paged = [each for each in zip(manifest.pools, sizes.pages, strict=True) if not each[0].holds_state]
        self._pools = [PagePool(*each) for each in paged]
        self._prefixes = PrefixIndex(self._pools)
        self._open: dict[int, History] = {}
        wanted = partial(_state_pages_wanted, self._open.values())
        self._states = StatePool(sizes.pages[-1], self.slots, wanted) if manifest.states else None
        self._closed: deque[History] = deque()
        self._shortest_window = min(filter(None, manifest.work.windows), default=self.context)
        self.chunk_tokens = engine.stages.step_tokens if engine.stages else manifest.chunk_tokens
        # The most tokens that one sequence can have, with the pools to itself.
        self.capacity = self.context
        for pool, pages in paged:
            if pages <= pool.pages_held(self.context):
                self.capacity = min(self.capacity, pages * pool.page_tokens)

    @property
    def bytes_used(self) -> list[int]:
        self.free_closed()
        held = (
            [pool.held for pool in (*self._pools, self._states) if pool]
            if self.manifest.has_pages
            else [len(self._open)]
        )
        return list(bytes_per_device(held, self.manifest.page_bytes))

    @property
    def has_free_slot(self) -> bool:
        self.free_closed()
        return len(self._open) < self.slots

    @property
    def way_to_more_room(self) -> str:
        if self.capacity < self.context:
            return f"give a larger --cache-memory, as this one holds {self.capacity} tokens"
        return way_to_more_context(self.manifest, self.context)

    def check_room(self, held: int, new: int) -> None:
        if held + new > self.capacity:
            what = f"context of {self.context} tokens" if held + new > self.context else "cache"
            raise ContextFullError(
                f"the {what} is full: {held} held and {new} more to add; {self.way_to_more_room}"
            )

    def check_sinks(self, sinks: int | None) -> int | None:
        if sinks is None:
            return None
        sinks = whole_number(sinks, "--sink-tokens", 0, self.context - 2)
        if self._states or any(pool.chunked for pool in self.manifest.pools):
            kind = "recurrent state" if self._states else "chunked attention"
            raise KVPassError(
                f"--sink-tokens cannot take tokens out of this model's {kind}; give a larger --context"
            )
        if not self.manifest.interface.largest_shift:
            raise KVPassError(
                "--sink-tokens needs positions that can be shifted, as RoPE's can, and this model's cannot"
            )
        if self.capacity < self.context:
            raise KVPassError(f"--sink-tokens needs room for a whole context; {self.way_to_more_room}")
        return sinks

    def open(self, sinks: int | None = None, owner: object = None) -> History:
        if not self.has_free_slot:
            way_out = "give" if self.manifest.has_pages else "export with"
            raise KVPassError(
                f"all {self.slots} sequence slots are in use; close one, or {way_out} more --max-sequences"
            )
        number = next(number for number in range(self.slots) if number not in self._open)
        slot = (
            PagedSlot(number, self._pools, self._states, self._engine)
            if self.manifest.has_pages
            else FixedSlot(number, self.manifest.interface)
        )
        history = self._open[number] = History(slot, self.store, self.context, self.check_sinks(sinks), owner)
        return history

    def owns(self, history: History) -> bool:
        return not history.is_closed and self._open.get(history.slot.number) is history

    def close_later(self, history: History) -> None:
        """The garbage collector may call this at any point, so only `free_closed` frees the pages."""
        history.is_closed = True
        self._closed.append(history)

    def free_closed(self) -> None:
        while self._closed:
            history = self._closed[0]
            if self._open.get(history.slot.number) is history:
                history.truncate(0)
                del self._open[history.slot.number]
            self._closed.popleft()

    def close_all_later(self, owner: object) -> None:
        for history in self._open.values():
            if history.owner is owner:
                self.close_later(history)

    def recount(self) -> None:
        """Rebuilds the reference counts, after an interrupt that may have come in the middle of an update."""
        self._prefixes = PrefixIndex(self._pools)
        slots = [each.slot for each in self._open.values() if isinstance(each.slot, PagedSlot)]
        for number, pool in enumerate(self._pools):
            pool.recount([page for slot in slots for page in slot.reset_to_held(number)])
        if self._states:
            self._states.recount(
                [page for slot in slots if slot.state for page in slot.state.reset_to_held()]
            )

    def fork(self, history: History) -> History:
        """All its tokens must be stored. Eviction rewrites pages, so one with sink tokens shares none."""
        child, slot = self.open(history.sinks), history.slot
        child.salt = history.salt
        try:
            if isinstance(slot, PagedSlot) and isinstance(child.slot, PagedSlot) and history.sinks is None:
                child.slot.share(slot.seal(history.stored), history.stored, slot.min_valid_length)
                if slot.state and child.slot.state:
                    child.slot.state.share(slot.state.seal(), history.stored)
                child.commit(history.tokens)
            else:
                child.load(history.copy_to_host())
        except BaseException:
            self.close_later(child)
            raise
        return child

    def publish(self, history: History) -> None:
        """Adds its pages to the prefix cache."""
        if isinstance(slot := history.slot, PagedSlot) and history.stored and history.sinks is None:
            key = PrefixKey(history.tokens[: history.stored], history.salt)
            states = slot.state.seal() if slot.state else None
            self._prefixes.add(Prefix(key, slot.seal(history.stored), slot.min_valid_length, states))

    def adopt(self, history: History, tokens: list[int]) -> int:
        """Starts an empty history from the longest cached prefix of `tokens`. Gives that length."""
        prefix, length, shared = self._prefixes.longest(tokens, history.salt)
        if state := history.slot.state:
            state.plan_snapshots(len(tokens), shared)
        if prefix is None or history.sinks is not None or not isinstance(history.slot, PagedSlot):
            return 0
        history.slot.share(prefix.pages, length, prefix.min_rollback_length)
        if state and prefix.states:
            state.adopt(prefix.states, length)
        history.commit(tokens[:length])
        return length

    def call(self, runs: list[Run], greedy: bool) -> np.ndarray:
        """One call of the module, for tokens whose pages are reserved. It commits all of them, or none.

        Gives the wanted logits in order; if `greedy`, only the best token of each.
        """
        batch = Batch(self._shortest_window)
        for history, tokens, wanted in runs:
            batch.add(tokens, history.slot.number, history.stored, history.stored + history.shift, wanted)
        try:
            results = self._engine.run(batch, greedy)
        except NotFiniteError as error:
            self._scrub([run.history for run in runs], error.slots)
            raise
        for history, tokens, _ in runs:
            history.commit(tokens)
        return results

    def _scrub(self, histories: list[History], faulty: Collection[int]) -> None:
        """Zeroes a format 1 ring's stale rows: kernels read beyond the window, and 0 * NaN is NaN."""
        for history in histories:
            if isinstance(history.slot, FixedSlot) and history.slot.number in faulty:
                history.load(history.copy_to_host())
