"""One sequence's recurrent state: its running page, and snapshots of it at earlier lengths.

A state cannot be cropped, so a sequence goes back to a snapshot and runs the tokens after it again. Nobody
holds a snapshot between calls: it is an idle page, which lasts until its memory is needed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

from kvpass.cache_spec import MILESTONES, STATE_ENTRIES, STATE_POOL
from kvpass.runtime.cache.pages import CacheFullError, Page, PagePool

_RECENT_EVERY, _RECENT_KEPT = 32, 2  # so that dropping a few tokens runs few again
_BEFORE_PROMPT_END = (16, 128)  # where a chat's next turn, or another question about one text, tends to part

Snapshots = Mapping[int, Page]  # by length


def nearest(snapshots: Snapshots, length: int) -> int:
    """The longest that is not beyond `length`; a sequence can always start again from 0."""
    return max((each for each, page in snapshots.items() if each <= length and not page.is_lost), default=0)


class StatePool(PagePool):
    """Minor snapshots are the latest tokens', and are replaced first. Major ones are those of prefixes."""

    def __init__(self, count: int, sequences: Callable[[], int]) -> None:
        super().__init__(STATE_POOL, count)
        self.minor: WeakSet[Page] = WeakSet()
        self._sequences = sequences

    @property
    def can_spare_a_page(self) -> bool:
        """Each other sequence may need one for the same call."""
        return self.available >= self._sequences()

    @property
    def has_unused_page(self) -> bool:
        return self.available > len(self.idle)

    @property
    def has_room_for_minor(self) -> bool:
        """Minor snapshots take only a few pages from the major ones."""
        return self._minor_count < _RECENT_KEPT or any(page in self.minor for page in self.idle)

    @property
    def _minor_count(self) -> int:
        return sum(not page.is_lost for page in self.minor)

    def take_for(self, *, is_minor: bool) -> Page:
        replaces_minor = self._minor_count + is_minor > _RECENT_KEPT
        page = self.take(next((each for each in self.idle if (each in self.minor) == replaces_minor), None))
        if is_minor:
            self.minor.add(page)
        return page


class StateTable:
    def __init__(self, pool: StatePool) -> None:
        self.pool = pool
        self._page: Page | None = None
        self._length: int | None = 0  # whose state the page has; None while a call may be changing it
        self._snapshots: dict[int, Page] = {}
        self._expected: list[int] = []
        self._in_call: dict[int, Page] = {}  # held, for a call to read or to write

    @property
    def _needs_page(self) -> bool:
        return self._page is None or self._page.holders > 1 or bool(self._page.sealed)

    @property
    def has_room(self) -> bool:
        return bool(self.pool.available) or (self._page is not None and self._page.holders == 1)

    @property
    def can_undo_draft(self) -> bool:
        return self.pool.available > self._needs_page

    @property
    def entries(self) -> list[int]:
        """For the module's page table."""
        assert self._page is not None
        return [
            self._page.number,
            *(each for at, page in self._in_call.items() for each in (at, page.number)),
        ]

    def expect(self, length: int, parting: int) -> None:
        """A prompt's last token comes after `length` others. It leaves an earlier text at `parting`."""
        before_end = (length + 1 - each for each in _BEFORE_PROMPT_END if length >= 2 * each)
        self._expected = [parting, length, *before_end]

    def reserve(self, start: int, end: int, draft: int) -> None:
        """The last `draft` tokens may be taken back."""
        if self._needs_page:
            self._unshare(start)
        self._length, pool = None, self.pool
        if draft and pool.available:
            self._in_call[end - draft] = pool.take_for(is_minor=True)
        for length in [*self._expected, *MILESTONES[: end.bit_length() // 2]]:
            if self._wants(length, start, end):
                self._in_call[length] = pool.take_for(is_minor=False)
        for count, length in enumerate(range(end - end % _RECENT_EVERY, start, -_RECENT_EVERY)):
            has_room = pool.has_unused_page or (count < _RECENT_KEPT and pool.has_room_for_minor)
            if has_room and self._wants(length, start, end):
                self._in_call[length] = pool.take_for(is_minor=True)

    def _wants(self, length: int, start: int, end: int) -> bool:
        is_new = start < length <= end and length not in self._in_call
        return is_new and len(self._in_call) < STATE_ENTRIES // 2 and self.pool.can_spare_a_page

    def _unshare(self, start: int) -> None:
        """The kernels read the old page and write the new, so nothing is copied."""
        old = self._page
        if old is not None and not self.pool.available:
            if old.holders > 1:
                raise CacheFullError
            self._page, old.is_lost = Page(old.number), True
            return
        self._page = self.pool.take_for(is_minor=False)
        if old is not None:
            self._in_call[start] = self._snapshots[start] = old

    def commit(self, length: int) -> None:
        for at, page in self._in_call.items():
            page.sealed, self._snapshots[at] = 1, page
        self._end_call()
        self._length = length

    def _end_call(self) -> None:
        if self._in_call:
            held, self._in_call = self._in_call, {}
            for _, page in sorted(held.items()):
                self.pool.release(page)
            self._snapshots = {at: page for at, page in self._snapshots.items() if not page.is_lost}

    def _let_go(self) -> None:
        self._end_call()
        page, self._page, self._length = self._page, None, 0
        if page is not None:
            self.pool.release(page)

    def crop(self, length: int) -> None:
        if not length and self._page is not None:
            self.pool.minor.discard(self._page)  # if it is sealed, a later prompt may go on from it
        if self._length is None or self._length > length:
            self._let_go()
        self._snapshots = {at: page for at, page in self._snapshots.items() if at <= length}

    def nearest(self, length: int) -> int:
        return length if self._length == length else nearest(self._snapshots, length)

    def recall(self, length: int) -> None:
        """Goes back to a length that `nearest` gave."""
        if self._length != length:
            self._let_go()
            if length:
                self.pool.hold(page := self._snapshots[length])
                self._page, self._length = page, length

    def seal(self) -> Snapshots:
        """There is then one of the present length: if need be, the running page."""
        if self._page is not None and self._length and nearest(self._snapshots, self._length) < self._length:
            self.pool.minor.add(self._page)
            self._page.sealed, self._snapshots[self._length] = 1, self._page
        return dict(self._snapshots)

    def share(self, snapshots: Snapshots, length: int) -> None:
        """Of an empty table."""
        self._snapshots = {at: page for at, page in snapshots.items() if at <= length}
        self.recall(self.nearest(length))

    def worth_saving(self) -> Snapshots:
        kept = {
            at: page
            for at, page in self._snapshots.items()
            if not page.is_lost and page not in self.pool.minor
        }
        return kept | ({self._length: self._page} if self._page is not None and self._length else {})

    @contextmanager
    def restoring(self, length: int) -> Iterator[int]:
        """Gives the number of a page to fill. The sequence then stands at that length."""
        self._let_go()
        self._length = None
        self._in_call[length] = page = self.pool.take_for(is_minor=False)
        yield page.number
        self.commit(0)
        self.recall(length)

    def forget_unheld(self) -> Iterable[Page]:
        """Gives the pages that it holds."""
        self._snapshots, self._in_call = {}, {}
        if self._length is None or self._page is None or self._page.is_lost:
            self._page, self._length = None, 0
        return [] if self._page is None else [self._page]
