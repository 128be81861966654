"""One sequence's recurrent state: its running page, and snapshots of it at earlier lengths.

A state cannot be cropped, so a sequence goes back to a snapshot and runs the tokens after it again. Nobody
holds a snapshot between calls: it is an idle page, which lasts until its memory is needed.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from kvpass.cache_spec import MILESTONES, STATE_ENTRIES
from kvpass.runtime.cache.pages import Page
from kvpass.runtime.cache.state_pool import RECENT_KEPT, StatePool, Use

_RECENT_EVERY = 32  # so that dropping a few tokens runs few again
# Before a prompt's end: where a chat's next turn, or another question about one text, tends to part.
_BEFORE_NEXT_TURN, _BEFORE_QUESTION = 16, 128
_OF_A_CHAT = (Use.ANSWER, Use.TURN)
_MILESTONES = [(length, Use.GUESS) for length in MILESTONES]

Snapshots = Mapping[int, Page]  # by length


def nearest(snapshots: Snapshots, length: int) -> int:
    """The longest that is not beyond `length`; a sequence can always start again from 0."""
    return max((each for each, page in snapshots.items() if each <= length and not page.is_lost), default=0)


class StateTable:
    def __init__(self, pool: StatePool) -> None:
        self.pool = pool
        self._page: Page | None = None
        self._length: int | None = 0  # whose state the page has; None while a call may be changing it
        self._snapshots: dict[int, Page] = {}
        self._expected: list[tuple[int, Use]] = []
        self._parting = 0
        self._in_call: dict[int, Page] = {}  # held, for a call to read or to write

    @property
    def needs_page(self) -> bool:
        return self._page is None or self._page.holders > 1 or bool(self._page.sealed)

    @property
    def has_room(self) -> bool:
        return bool(self.pool.available) or (self._page is not None and self._page.holders == 1)

    @property
    def can_undo_draft(self) -> bool:
        return self.pool.available > self.needs_page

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
        self.pool.count_prompt()
        ends = (_BEFORE_NEXT_TURN, Use.TURN), (1, Use.GUESS), (_BEFORE_QUESTION, Use.GUESS)
        self._expected = [(length + 1 - each, use) for each, use in ends if each == 1 or length >= 2 * each]
        self._parting = parting

    def reserve(self, start: int, end: int, draft: int) -> None:
        """The last `draft` tokens may be taken back."""
        is_far = self._parting - _BEFORE_NEXT_TURN > max(self._snapshots, default=0)
        if self.needs_page:
            self._unshare(start)
        self._length, pool = None, self.pool
        if draft and pool.available:
            self._in_call[end - draft] = pool.take_for(Use.RECENT)
        if start < self._parting <= end:
            self._keep(self._parting, Use.SHARED if is_far else Use.GUESS)
        for length, use in [*self._expected, *_MILESTONES[: end.bit_length() // 2]]:
            if start < length <= end:
                self._keep(length, use)
        for count, length in enumerate(range(end - end % _RECENT_EVERY, start, -_RECENT_EVERY)):
            if count < RECENT_KEPT or pool.has_unused_page:
                self._keep(length, Use.RECENT)

    def _keep(self, length: int, use: Use) -> None:
        """Has the call write a snapshot, if there is room."""
        pool = self.pool
        if page := self._in_call.get(length):
            pool.uses[page] = max(pool.uses[page], use)
        elif len(self._in_call) < STATE_ENTRIES // 2 and pool.can_spare_a_page and pool.has_room_for(use):
            self._in_call[length] = pool.take_for(use)

    def _unshare(self, start: int) -> None:
        """The kernels read the old page and write the new, so nothing is copied."""
        old, pool = self._page, self.pool
        if old is not None and old.holders == 1 and not pool.has_room_for(max(pool.uses[old], Use.GUESS)):
            self._page, old.is_lost = pool.successor(old), True
            return
        self._page = pool.take_for(Use.ANSWER)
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
        if not length and self._page is not None:  # if it is sealed, a later prompt may go on from it
            self.pool.uses[self._page] = max(self.pool.uses[self._page], Use.ANSWER)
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
            self.pool.uses[self._page] = Use.RECENT
            self._page.sealed, self._snapshots[self._length] = 1, self._page
        return dict(self._snapshots)

    def share(self, snapshots: Snapshots, length: int) -> None:
        """Of an empty table."""
        self._snapshots = {at: page for at, page in snapshots.items() if at <= length}
        self.recall(self.nearest(length))

    def adopt(self, snapshots: Snapshots, length: int) -> None:
        """An earlier prompt's. A chat takes each turn once, but any other prefix is likely to come again."""
        self.share(snapshots, length)
        assert self._page is not None
        uses = self.pool.uses
        if uses[self._page] in _OF_A_CHAT:
            uses.update({page: Use.GUESS for page in snapshots.values() if uses.get(page) in _OF_A_CHAT})
        else:
            uses[self._page] = Use.SHARED

    def worth_saving(self) -> Snapshots:
        kept = {
            at: page
            for at, page in self._snapshots.items()
            if not page.is_lost and self.pool.uses[page] is not Use.RECENT
        }
        return kept | ({self._length: self._page} if self._page is not None and self._length else {})

    @contextmanager
    def restoring(self, length: int) -> Iterator[int]:
        """Gives the number of a page to fill. The sequence then stands at that length."""
        self._let_go()
        self._length = None
        self._in_call[length] = page = self.pool.take_for(Use.GUESS)
        yield page.number
        self.commit(0)
        self.recall(length)

    def forget_unheld(self) -> Iterable[Page]:
        """Gives the pages that it holds."""
        self._snapshots, self._in_call = {}, {}
        if self._length is None or self._page is None or self._page.is_lost:
            self._page, self._length = None, 0
        return [] if self._page is None else [self._page]
