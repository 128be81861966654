"""The pages of recurrent state, and the policy that evicts snapshots."""

from collections.abc import Callable
from enum import IntEnum

from kvpass.cache_spec import STATE_POOL
from kvpass.runtime.cache.pages import Page, PagePool

RECENT_KEPT = 2
_FEWEST_BRANCHES = 4


class Use(IntEnum):
    """What a snapshot is for, from the least likely to be wanted again."""

    RECENT = 0  # dropping the latest tokens
    BRANCH = 1  # a later prompt that might diverge there
    ANSWER = 2  # a chat's next turn, if it repeats the answer; a running page will be one
    TURN = 3  # the same, also if the template rewrites the answer
    SHARED = 4  # a prefix that several prompts have had


_LIFETIMES = {Use.ANSWER: 2, Use.TURN: 6, Use.SHARED: 8}  # in prompts per slot; others last for one prompt
_EVICTION_ORDER = (Use.BRANCH, Use.RECENT, Use.ANSWER, Use.TURN, Use.SHARED)  # among equal ages


class StatePool(PagePool):
    """A prompt leaves more snapshots than a slot's share of the pool, so under LRU chats would lose all.

    The oldest is evicted, where age is the time since a page was last held, over its use's lifetime.
    """

    def __init__(self, count: int, slots: int, wanted: Callable[[], int]) -> None:
        """`wanted` counts the sequences that need a page to go on."""
        super().__init__(STATE_POOL, count)
        self._slots, self._wanted, self._prompts = slots, wanted, 0
        self._most_branches = max(count - 2 * slots, _FEWEST_BRANCHES)  # a chat in each slot needs two pages
        self._last_held: dict[int, int] = {}  # by page number
        self.uses: dict[Page, Use] = {}  # of all pages that are not lost

    def count_prompt(self) -> None:
        self._prompts += 1

    @property
    def can_spare_a_page(self) -> bool:
        return self.available > self._wanted()

    @property
    def has_unused_page(self) -> bool:
        return self.available > len(self.idle)

    def has_room_for(self, use: Use) -> bool:
        """Unlikely uses may evict only a few pages of likely ones, and none of the latest prompt."""
        branches = self._pages_up_to(Use.BRANCH)
        if use <= Use.BRANCH and sum(page.ref_count > 0 for page in branches) >= self._most_branches:
            return False  # leaves pages for the call's other prompts
        if (victim := self._victim(use)) is None:
            return self.has_unused_page
        if use is Use.RECENT and len(self._pages_up_to(use)) >= RECENT_KEPT:
            return self.uses[victim] is use
        if self.uses[victim] <= max(use, Use.BRANCH) or self._age(victim) > 1:
            return True
        return self._age(victim) > 0 and (use > Use.BRANCH or len(branches) < self._most_branches)

    def allocate_for(self, use: Use) -> Page:
        return self._register(self.allocate(self._victim(use)), use)

    def reuse_in_place(self, old: Page) -> Page:
        """A new page in the same memory, which only the caller may hold."""
        return self._register(Page(old.number), Use.ANSWER)

    def release(self, page: Page) -> None:
        self._last_held[page.number] = self._prompts
        super().release(page)

    def recount(self, held: list[Page]) -> None:
        super().recount(held)
        self.uses = {page: self.uses[page] for page in held}

    def _register(self, page: Page, use: Use) -> Page:
        self.uses = {old: each for old, each in self.uses.items() if not old.is_lost} | {page: use}
        return page

    def _pages_up_to(self, use: Use) -> list[Page]:
        return [page for page, each in self.uses.items() if each <= use and not page.is_lost]

    def _age(self, page: Page) -> float:
        lifetime = _LIFETIMES.get(self.uses[page], 0) * self._slots or 1
        return (self._prompts - self._last_held[page.number]) / lifetime

    def _victim(self, use: Use) -> Page | None:
        if self.has_unused_page:
            return None
        recent = [page for page in self.idle if self.uses[page] is Use.RECENT]
        if recent and len(self._pages_up_to(Use.RECENT)) + (use is Use.RECENT) > RECENT_KEPT:
            return recent[0]
        return max(
            self.idle,
            key=lambda page: (self._age(page), -_EVICTION_ORDER.index(self.uses[page])),
            default=None,
        )
