"""A pool's allocator, with a reference count for each page."""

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
    """One allocation of a page. Once its memory is allocated again, this object is marked as lost."""

    number: int
    ref_count: int = 1
    sealed: int = 0  # leading tokens that a fork or the prefix cache may read, so they are copy-on-write
    is_lost: bool = False


LOST = Page(0, ref_count=0, is_lost=True)


class PagePool:
    def __init__(self, pool: Pool, count: int) -> None:
        self.spec, self.window, self.page_tokens, self.count = pool, pool.window, pool.page_tokens, count
        self.held = 0
        self._touched = 0
        self._free: list[int] = []
        self._idle: dict[Page, None] = {}  # sealed, with no references; in LRU order

    @property
    def available(self) -> int:
        return self.count - self.held

    @property
    def idle(self) -> KeysView[Page]:
        return self._idle.keys()

    def allocate(self, victim: Page | None = None) -> Page:
        """A freed page, else an untouched one, else an idle one: `victim`, or the least recently used."""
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

    def retain(self, page: Page) -> None:
        if not page.ref_count:
            del self._idle[page]
            self.held += 1
        page.ref_count += 1

    def recount(self, held: list[Page]) -> None:
        """`held` lists a page once for each reference. All other pages are lost."""
        counts = Counter(held)
        for page in self._idle.keys() - counts.keys():
            page.is_lost = True
        for page, count in counts.items():
            page.ref_count = count
        self._free = sorted(set(range(self._touched)) - {page.number for page in counts})
        self._idle, self.held = {}, len(counts)

    def release(self, page: Page) -> None:
        page.ref_count -= 1
        if page.ref_count:
            return
        self.held -= 1
        if page.sealed:
            self._idle[page] = None
        else:
            page.is_lost = True
            self._free.append(page.number)
