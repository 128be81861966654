"""One sequence's pages in one pool."""

from collections.abc import Callable

from kvpass.cache_spec import ROLLBACK_TOKENS, ceil_div
from kvpass.runtime.cache.pages import LOST, CacheFullError, Page, PagePool


def first_page(pool: PagePool, length: int) -> int:
    """The first page that the token after `length` others attends to."""
    return pool.spec.first_seen(length) // pool.page_tokens


class PageTable:
    """Pages before `first_held` have left the window and are released. A crop may still reacquire them."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages: list[Page] = []
        self.first_held = 0
        self.has_changed = False  # since it was last written to the module

    @property
    def min_rollback_length(self) -> int:
        """The shortest length that needs only the pages held."""
        return self.first_held and self.pool.spec.first_seeing_from(self.first_held * self.pool.page_tokens)

    def room(self, length: int) -> int:
        """How many tokens can follow `length`."""
        is_shared = (
            length % self.pool.page_tokens and self.pages[length // self.pool.page_tokens].ref_count > 1
        )
        return max(
            (len(self.pages) + self.pool.available - is_shared) * self.pool.page_tokens - length, 0
        ) * (self.pool.available >= is_shared)

    def reserve(self, start: int, end: int, copy: Callable[[int, int], None]) -> None:
        """Allocates pages for those tokens, and copies the first on write if it is shared or sealed."""
        at, row = divmod(start, self.pool.page_tokens)
        if row and (self.pages[at].ref_count > 1 or self.pages[at].sealed > row):
            self._unshare(at, copy)
        while len(self.pages) * self.pool.page_tokens < end:
            self.has_changed = True
            self.pages.append(self.pool.allocate())

    def _unshare(self, at: int, copy: Callable[[int, int], None]) -> None:
        old, self.has_changed = self.pages[at], True
        if not self.pool.available:
            if old.ref_count > 1:
                raise CacheFullError
            self.pages[at], old.is_lost = Page(old.number), True
            return
        new = self.pool.allocate()
        try:
            copy(old.number, new.number)
        except BaseException:
            self.pool.release(new)
            raise
        self.pages[at] = new
        self.pool.release(old)

    def slide(self, length: int) -> None:
        while self.first_held < self.first_kept(length):
            page = self.pages[self.first_held]
            page.sealed = self.pool.page_tokens
            self.first_held += 1
            self.pool.release(page)

    def first_kept(self, length: int) -> int:
        return first_page(self.pool, max(length - 1 - ROLLBACK_TOKENS, 0))

    def crop(self, length: int) -> None:
        """Releases from the end, so that LRU reuses a prompt's last pages before its first."""
        while len(self.pages) > ceil_div(length, self.pool.page_tokens):
            page = self.pages.pop()
            if len(self.pages) >= self.first_held:
                self.pool.release(page)
        self.first_held = min(self.first_held, len(self.pages))

    def reacquire(self, length: int) -> bool:
        """Holds again what the token after `length` attends to, unless some of it is lost."""
        first = first_page(self.pool, length)
        if first >= self.first_held:
            return True
        if any(page.is_lost for page in self.pages[first : self.first_held]):
            return False
        for page in self.pages[first : self.first_held]:
            self.pool.retain(page)
        self.first_held, self.has_changed = first, True
        return True

    def start_from(self, pages: list[Page], length: int) -> None:
        """Of an empty table. `reacquire` then holds them."""
        self.pages = pages[: ceil_div(length, self.pool.page_tokens)]
        self.first_held = len(self.pages)

    def allocate(self, length: int) -> None:
        """Of an empty table: new pages for what a sequence of that length holds."""
        self.first_held = self.first_kept(length)
        self.pages = [LOST] * self.first_held
        while len(self.pages) * self.pool.page_tokens < length:
            self.has_changed = True
            self.pages.append(self.pool.allocate())

    def reset_to_held(self) -> list[Page]:
        """Forgets the released pages, and gives the others."""
        self.first_held, self.has_changed = min(self.first_held, len(self.pages)), True
        self.pages[: self.first_held] = [LOST] * self.first_held
        return self.pages[self.first_held :]

    def seal(self, length: int) -> list[Page]:
        for at in range(self.first_held, ceil_div(length, self.pool.page_tokens)):
            page = self.pages[at]
            page.sealed = max(page.sealed, min(length - at * self.pool.page_tokens, self.pool.page_tokens))
        return self.pages[: ceil_div(length, self.pool.page_tokens)]
