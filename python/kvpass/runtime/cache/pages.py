"""A pool's pages, and who holds them."""

from collections import Counter
from collections.abc import KeysView
from dataclasses import dataclass

from kvpass.cache_spec import Pool
from kvpass.errors import KVPassError


class CacheFullError(KVPassError):
    def __init__(self) -> None:
        super().__init__("the cache has no free page; close a sequence, or give a larger --cache-memory")


@dataclass(eq=False, slots=True)
class Page:
    """One use of a page's memory. Once that goes to another use, this is lost to all who remember it."""

    number: int
    holders: int = 1
    sealed: int = 0  # the leading tokens that someone may come back for, which must not change
    is_lost: bool = False


LOST = Page(0, holders=0, is_lost=True)


class PagePool:
    def __init__(self, pool: Pool, count: int) -> None:
        self.spec, self.window, self.page_tokens, self.count = pool, pool.window, pool.page_tokens, count
        self.held = 0
        self._touched = 0
        self._free: list[int] = []
        self._idle: dict[Page, None] = {}  # sealed, but held by nobody; the longest unused first

    @property
    def available(self) -> int:
        return self.count - self.held

    @property
    def idle(self) -> KeysView[Page]:
        return self._idle.keys()

    def take(self, victim: Page | None = None) -> Page:
        """Memory that has been touched goes first, and last an idle page: `victim`, or the longest unused."""
        if not self.available:
            raise CacheFullError
        if self._free:
            number = self._free.pop()
        elif self._touched < self.count:
            number, self._touched = self._touched, self._touched + 1
        else:
            del self._idle[oldest := victim or next(iter(self._idle))]
            number, oldest.is_lost = oldest.number, True
        self.held += 1
        return Page(number)

    def hold(self, page: Page) -> None:
        if not page.holders:
            del self._idle[page]
            self.held += 1
        page.holders += 1

    def recount(self, held: list[Page]) -> None:
        """`held` has each page once for each of its holders. All others are lost."""
        holders = Counter(held)
        for page in self._idle.keys() - holders.keys():
            page.is_lost = True
        for page, count in holders.items():
            page.holders = count
        self._free = sorted(set(range(self._touched)) - {page.number for page in holders})
        self._idle, self.held = {}, len(holders)

    def release(self, page: Page) -> None:
        page.holders -= 1
        if page.holders:
            return
        self.held -= 1
        if page.sealed:
            self._idle[page] = None
        else:
            page.is_lost = True
            self._free.append(page.number)
