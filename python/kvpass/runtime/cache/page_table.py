"""One sequence's pages in one pool."""

from collections.abc import Callable

from kvpass.cache_spec import ROLLBACK_TOKENS, ceil_div
from kvpass.runtime.cache.pages import LOST, CacheFullError, Page, PagePool


def first_page(pool: PagePool, length: int) -> int:
    """The first that the token after `length` others attends to."""
    return pool.spec.first_seen(length) // pool.page_tokens


class PageTable:
    """Pages that have left the window are only remembered, for a crop that comes before they are lost."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages: list[Page] = []
        self.first_held = 0
        self.has_changed = False  # since the module was told

    @property
    def floor(self) -> int:
        """The shortest length from which the pages held let the sequence go on."""
        return self.first_held and self.pool.spec.first_seeing_from(self.first_held * self.pool.page_tokens)

    def room(self, length: int) -> int:
        """How many tokens can follow `length`."""
        is_shared = length % self.pool.page_tokens and self.pages[length // self.pool.page_tokens].holders > 1
        return max(
            (len(self.pages) + self.pool.available - is_shared) * self.pool.page_tokens - length, 0
        ) * (self.pool.available >= is_shared)

    def reserve(self, start: int, end: int, copy: Callable[[int, int], None]) -> None:
        """Makes the pages of those tokens the sequence's alone."""
        at, row = divmod(start, self.pool.page_tokens)
        if row and (self.pages[at].holders > 1 or self.pages[at].sealed > row):
            self._unshare(at, copy)
        while len(self.pages) * self.pool.page_tokens < end:
            self.has_changed = True
            self.pages.append(self.pool.take())

    def _unshare(self, at: int, copy: Callable[[int, int], None]) -> None:
        old, self.has_changed = self.pages[at], True
        if not self.pool.available:
            if old.holders > 1:
                raise CacheFullError
            self.pages[at], old.is_lost = Page(old.number), True
            return
        new = self.pool.take()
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
        """From the end, so that a prompt's last pages are lost before its first."""
        while len(self.pages) > ceil_div(length, self.pool.page_tokens):
            page = self.pages.pop()
            if len(self.pages) >= self.first_held:
                self.pool.release(page)
        self.first_held = min(self.first_held, len(self.pages))

    def recall(self, length: int) -> bool:
        """Holds again what the token after `length` attends to, unless some of it is lost."""
        first = first_page(self.pool, length)
        if first >= self.first_held:
            return True
        if any(page.is_lost for page in self.pages[first : self.first_held]):
            return False
        for page in self.pages[first : self.first_held]:
            self.pool.hold(page)
        self.first_held, self.has_changed = first, True
        return True

    def remember(self, pages: list[Page], length: int) -> None:
        """Of an empty table. `recall` then holds them."""
        self.pages = pages[: ceil_div(length, self.pool.page_tokens)]
        self.first_held = len(self.pages)

    def allocate(self, length: int) -> None:
        """Of an empty table: new pages for what a sequence of that length holds."""
        self.first_held = self.first_kept(length)
        self.pages = [LOST] * self.first_held
        while len(self.pages) * self.pool.page_tokens < length:
            self.has_changed = True
            self.pages.append(self.pool.take())

    def forget_unheld(self) -> list[Page]:
        """Gives the pages that it holds."""
        self.first_held, self.has_changed = min(self.first_held, len(self.pages)), True
        self.pages[: self.first_held] = [LOST] * self.first_held
        return self.pages[self.first_held :]

    def seal(self, length: int) -> list[Page]:
        for at in range(self.first_held, ceil_div(length, self.pool.page_tokens)):
            page = self.pages[at]
            page.sealed = max(page.sealed, min(length - at * self.pool.page_tokens, self.pool.page_tokens))
        return self.pages[: ceil_div(length, self.pool.page_tokens)]
