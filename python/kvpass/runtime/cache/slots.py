"""Where one sequence's keys and values are: in pages, or for a format 1 module in a slot's own rows."""

from abc import ABC, abstractmethod
from functools import partial

from kvpass.artifact.manifest_parts import Interface
from kvpass.cache_spec import ROLLBACK_TOKENS, ceil_div
from kvpass.runtime.cache.page_table import PageTable
from kvpass.runtime.cache.pages import Page, PagePool
from kvpass.runtime.cache.state_pool import StatePool
from kvpass.runtime.cache.state_table import StateTable
from kvpass.runtime.device.engine import Engine


class Slot(ABC):
    def __init__(self, number: int) -> None:
        self.number = number
        self.min_valid_length = 0  # rows before its window were overwritten in a ring, or never restored
        self.state: StateTable | None = None

    @property
    def min_rollback_length(self) -> int:
        """Truncating below this may need a new prefill."""
        return self.min_valid_length

    @abstractmethod
    def room(self, length: int) -> int:
        """How many tokens the next call can add."""

    @abstractmethod
    def can_hold(self, length: int) -> bool:
        """Whether the pages that are free now will do for a sequence of that length."""

    @abstractmethod
    def reserve(self, start: int, end: int, draft: int = 0) -> None:
        """Before a call writes those tokens, of which the last `draft` may be rejected."""

    @abstractmethod
    def allocate(self, length: int) -> None:
        """Of an empty slot, before a whole sequence is copied in."""

    @abstractmethod
    def slide(self, length: int) -> None:
        """After a call that succeeded. It frees what has left the windows."""

    @abstractmethod
    def page_number(self, pool: int, at: int) -> int | None:
        """None if the page is not held."""

    def crop(self, length: int) -> None:
        if not length:
            self.min_valid_length = 0

    def reacquire(self, length: int) -> bool:
        """Whether the sequence can go on from that length. It holds again any pages that this needs."""
        return length >= self.min_valid_length


class PagedSlot(Slot):
    def __init__(self, number: int, pools: list[PagePool], states: StatePool | None, engine: Engine) -> None:
        super().__init__(number)
        self.state = StateTable(states) if states else None
        self._state_entries: list[list[int]] = []  # as last written to the module
        self._engine, self._tables = engine, [PageTable(pool) for pool in pools]
        self._copiers = [partial(engine.copy_page, pool) for pool in range(len(pools))]

    @property
    def min_rollback_length(self) -> int:
        return max(self.min_valid_length, *(table.min_rollback_length for table in self._tables))

    def room(self, length: int) -> int:
        return (
            min(table.room(length) for table in self._tables) if not self.state or self.state.has_room else 0
        )

    def can_hold(self, length: int) -> bool:
        return (not self.state or self.state.has_room) and all(
            ceil_div(length, table.pool.page_tokens) - table.first_kept(length)
            <= len(table.pages) - table.first_held + table.pool.available
            for table in self._tables
        )

    def reserve(self, start: int, end: int, draft: int = 0) -> None:
        has_changed, entries = False, []
        for table, copy in zip(self._tables, self._copiers, strict=True):
            table.reserve(start, end, copy)
            has_changed |= table.has_changed
        if self.state:
            self.state.reserve(start, end, draft)
            entries = [self.state.entries]
        if has_changed or entries != self._state_entries:
            numbers = [[page.number for page in table.pages] for table in self._tables]
            self._state_entries = []
            self._engine.write_table(self.number, numbers + entries)
            self._state_entries = entries
            for table in self._tables:
                table.has_changed = False

    def allocate(self, length: int) -> None:
        for table in self._tables:
            table.allocate(length)

    def slide(self, length: int) -> None:
        for table in self._tables:
            if table.pool.window:
                table.slide(length)
        if self.state:
            self.state.commit(length)

    def page_number(self, pool: int, at: int) -> int | None:
        table = self._tables[pool]
        return table.pages[at].number if at >= table.first_held else None

    def crop(self, length: int) -> None:
        super().crop(length)
        for table in self._tables:
            table.crop(length)
        if self.state:
            self.state.crop(length)

    def reacquire(self, length: int) -> bool:
        return super().reacquire(length) and all(table.reacquire(length) for table in self._tables)

    def reset_to_held(self, pool: int) -> list[Page]:
        return self._tables[pool].reset_to_held()

    def seal(self, length: int) -> list[list[Page]]:
        """Gives the pages of the first `length` tokens, and makes them copy-on-write."""
        return [table.seal(length) for table in self._tables]

    def share(self, pages: list[list[Page]], length: int, min_valid_length: int) -> None:
        """Of an empty slot. The pages must be sealed, and none that `length` needs may be lost."""
        self.min_valid_length = min_valid_length
        for table, each in zip(self._tables, pages, strict=True):
            table.start_from(each, length)
            table.reacquire(length)
            table.reacquire(max(length - 1 - ROLLBACK_TOKENS, 0))


class FixedSlot(Slot):
    """Its one page holds a whole sequence. A sliding layer's rows are a ring."""

    def __init__(self, number: int, interface: Interface) -> None:
        super().__init__(number)
        self._interface = interface

    def room(self, length: int) -> int:
        return self._interface.context - length

    def can_hold(self, length: int) -> bool:
        return True

    def reserve(self, start: int, end: int, draft: int = 0) -> None:
        if 0 < self._interface.ring < end:
            self.min_valid_length = max(self.min_valid_length, end - self._interface.ring_slack - 1)

    def allocate(self, length: int) -> None:
        self.reserve(0, length)

    def slide(self, length: int) -> None:
        """A ring writes over its old rows."""

    def page_number(self, pool: int, at: int) -> int:
        return self.number
