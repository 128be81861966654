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
# Before a prompt's end: where a chat's next turn, or another question about one text, tends to diverge.
_BEFORE_NEXT_TURN, _BEFORE_QUESTION = 16, 128
_OF_A_CHAT = (Use.ANSWER, Use.TURN)
_MILESTONES = [(length, Use.BRANCH) for length in MILESTONES]

Snapshots = Mapping[int, Page]  # by length


def nearest(snapshots: Snapshots, length: int) -> int:
    """The length of the last snapshot up to `length`, or 0."""
    return max((each for each, page in snapshots.items() if each <= length and not page.is_lost), default=0)


class StateTable:
    def __init__(self, pool: StatePool) -> None:
        self.pool = pool
        self._page: Page | None = None
        self._length: int | None = 0  # whose state the page has; None while a call may be changing it
        self._snapshots: dict[int, Page] = {}
        self._planned: list[tuple[int, Use]] = []
        self._divergence = 0
        self._in_call: dict[int, Page] = {}  # held, for a call to read or to write

    @property
    def needs_page(self) -> bool:
        return self._page is None or self._page.ref_count > 1 or bool(self._page.sealed)

    @property
    def has_room(self) -> bool:
        return bool(self.pool.available) or (self._page is not None and self._page.ref_count == 1)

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

    def plan_snapshots(self, length: int, divergence: int) -> None:
        """For a prompt of `length` + 1 tokens, which shares the first `divergence` with an earlier one."""
        self.pool.count_prompt()
        ends = (_BEFORE_NEXT_TURN, Use.TURN), (1, Use.BRANCH), (_BEFORE_QUESTION, Use.BRANCH)
        self._planned = [(length + 1 - each, use) for each, use in ends if each == 1 or length >= 2 * each]
        self._divergence = divergence

    def reserve(self, start: int, end: int, draft: int) -> None:
        """The last `draft` tokens may be rejected."""
        is_far = self._divergence - _BEFORE_NEXT_TURN > max(self._snapshots, default=0)
        if self.needs_page:
            self._unshare(start)
        self._length, pool = None, self.pool
        if draft and pool.available:
            self._in_call[end - draft] = pool.allocate_for(Use.RECENT)
        if start < self._divergence <= end:
            self._add_snapshot(self._divergence, Use.SHARED if is_far else Use.BRANCH)
        for length, use in [*self._planned, *_MILESTONES[: end.bit_length() // 2]]:
            if start < length <= end:
                self._add_snapshot(length, use)
        for count, length in enumerate(range(end - end % _RECENT_EVERY, start, -_RECENT_EVERY)):
            if count < RECENT_KEPT or pool.has_unused_page:
                self._add_snapshot(length, Use.RECENT)

    def _add_snapshot(self, length: int, use: Use) -> None:
        """Has the call write a snapshot, if there is room."""
        pool = self.pool
        if page := self._in_call.get(length):
            pool.uses[page] = max(pool.uses[page], use)
        elif len(self._in_call) < STATE_ENTRIES // 2 and pool.can_spare_a_page and pool.has_room_for(use):
            self._in_call[length] = pool.allocate_for(use)

    def _unshare(self, start: int) -> None:
        """The kernels read the old page and write the new, so nothing is copied."""
        old, pool = self._page, self.pool
        if old is not None and old.ref_count == 1 and not pool.has_room_for(max(pool.uses[old], Use.BRANCH)):
            self._page, old.is_lost = pool.reuse_in_place(old), True
            return
        self._page = pool.allocate_for(Use.ANSWER)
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

    def _release(self) -> None:
        self._end_call()
        page, self._page, self._length = self._page, None, 0
        if page is not None:
            self.pool.release(page)

    def crop(self, length: int) -> None:
        if not length and self._page is not None:  # if it is sealed, a later prompt may go on from it
            self.pool.uses[self._page] = max(self.pool.uses[self._page], Use.ANSWER)
        if self._length is None or self._length > length:
            self._release()
        self._snapshots = {at: page for at, page in self._snapshots.items() if at <= length}

    def nearest(self, length: int) -> int:
        return length if self._length == length else nearest(self._snapshots, length)

    def roll_back(self, length: int) -> None:
        """Goes back to a length that `nearest` gave."""
        if self._length != length:
            self._release()
            if length:
                self.pool.retain(page := self._snapshots[length])
                self._page, self._length = page, length

    def seal(self) -> Snapshots:
        """Gives the snapshots. The running page becomes one, unless there is one of the present length."""
        if self._page is not None and self._length and nearest(self._snapshots, self._length) < self._length:
            self.pool.uses[self._page] = Use.RECENT
            self._page.sealed, self._snapshots[self._length] = 1, self._page
        return dict(self._snapshots)

    def share(self, snapshots: Snapshots, length: int) -> None:
        """Of an empty table."""
        self._snapshots = {at: page for at, page in snapshots.items() if at <= length}
        self.roll_back(self.nearest(length))

    def adopt(self, snapshots: Snapshots, length: int) -> None:
        """As `share`, from the prefix cache. A chat needs each turn once; any other prefix tends to recur."""
        self.share(snapshots, length)
        assert self._page is not None
        uses = self.pool.uses
        if uses[self._page] in _OF_A_CHAT:
            uses.update({page: Use.BRANCH for page in snapshots.values() if uses.get(page) in _OF_A_CHAT})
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
        self._release()
        self._length = None
        self._in_call[length] = page = self.pool.allocate_for(Use.BRANCH)
        yield page.number
        self.commit(0)
        self.roll_back(length)

    def reset_to_held(self) -> Iterable[Page]:
        """Forgets the snapshots, and gives any running page."""
        self._snapshots, self._in_call = {}, {}
        if self._length is None or self._page is None or self._page.is_lost:
            self._page, self._length = None, 0
        return [] if self._page is None else [self._page]
