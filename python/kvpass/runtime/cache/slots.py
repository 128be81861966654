"""Where one sequence's keys and values are: in pages, or for a format 1 module in a slot's own rows."""

from abc import ABC, abstractmethod
from functools import partial

from kvpass.artifact.manifest import Interface
from kvpass.cache_spec import ROLLBACK_TOKENS, ceil_div
from kvpass.runtime.cache.page_table import PageTable
from kvpass.runtime.cache.pages import Page, PagePool
from kvpass.runtime.cache.state_pool import StatePool
from kvpass.runtime.cache.state_table import StateTable
from kvpass.runtime.device.engine import Engine


class Slot(ABC):
    def __init__(self, number: int) -> None:
        self.number = number
        self.written_floor = 0  # going on from a shorter length takes rows that do not hold their tokens
        self.state: StateTable | None = None

    @property
    def floor(self) -> int:
        """The shortest length from which the sequence is sure to go on without running tokens again."""
        return self.written_floor

    @abstractmethod
    def room(self, length: int) -> int:
        """How many tokens the next call can add."""

    @abstractmethod
    def can_hold(self, length: int) -> bool:
        """Whether the pages that are free now will do for a sequence of that length."""

    @abstractmethod
    def reserve(self, start: int, end: int, draft: int = 0) -> None:
        """Before a call writes those tokens, of which the last `draft` may be taken back."""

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
            self.written_floor = 0

    def recall(self, length: int) -> bool:
        """Whether the sequence can go on from that length."""
        return length >= self.written_floor


class PagedSlot(Slot):
    def __init__(self, number: int, pools: list[PagePool], states: StatePool | None, engine: Engine) -> None:
        super().__init__(number)
        self.state = StateTable(states) if states else None
        self._state_entries: list[list[int]] = []  # as the module was told
        self._engine, self._tables = engine, [PageTable(pool) for pool in pools]
        self._copiers = [partial(engine.copy_page, pool) for pool in range(len(pools))]

    @property
    def floor(self) -> int:
        return max(self.written_floor, *(table.floor for table in self._tables))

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

    def recall(self, length: int) -> bool:
        return super().recall(length) and all(table.recall(length) for table in self._tables)

    def forget_unheld(self, pool: int) -> list[Page]:
        return self._tables[pool].forget_unheld()

    def seal(self, length: int) -> list[list[Page]]:
        """The pages of the first `length` tokens, which from now on are copied before those change."""
        return [table.seal(length) for table in self._tables]

    def share(self, pages: list[list[Page]], length: int, floor: int) -> None:
        """Of an empty slot. The pages must be sealed, and those that `length` needs not lost."""
        self.written_floor = floor
        for table, each in zip(self._tables, pages, strict=True):
            table.remember(each, length)
            table.recall(length)
            table.recall(max(length - 1 - ROLLBACK_TOKENS, 0))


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
            self.written_floor = max(self.written_floor, end - self._interface.ring_slack - 1)

    def allocate(self, length: int) -> None:
        self.reserve(0, length)

    def slide(self, length: int) -> None:
        """A ring writes over its old rows."""

    def page_number(self, pool: int, at: int) -> int:
        return self.number
