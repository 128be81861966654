"""The pages of recurrent state, and which snapshot goes when one is needed."""

from collections.abc import Callable
from enum import IntEnum

from kvpass.cache_spec import STATE_POOL
from kvpass.runtime.cache.pages import Page, PagePool

RECENT_KEPT = 2
_FEWEST_GUESSES = 4


class Use(IntEnum):
    """What a snapshot is for, from the least likely to be wanted again."""

    RECENT = 0  # dropping the latest tokens
    GUESS = 1  # a prompt that might part there
    ANSWER = 2  # a chat's next turn, if it repeats the answer; a running page will be one
    TURN = 3  # the same, also if the template rewrites the answer
    SHARED = 4  # a prefix that several prompts have had


_LIFETIMES = {Use.ANSWER: 2, Use.TURN: 6, Use.SHARED: 8}  # in prompts for each slot; others last for one
_FIRST_TO_GO = (Use.GUESS, Use.RECENT, Use.ANSWER, Use.TURN, Use.SHARED)  # of equal ages


class StatePool(PagePool):
    """A prompt leaves more snapshots than a slot's share of the pool, so under LRU chats would lose all.

    The oldest goes, but age is the share of its lifetime that has passed since it was last held.
    """

    def __init__(self, count: int, slots: int, wanted: Callable[[], int]) -> None:
        """`wanted` counts the sequences that need a page to go on."""
        super().__init__(STATE_POOL, count)
        self._slots, self._wanted, self._prompts = slots, wanted, 0
        self._most_guesses = max(count - 2 * slots, _FEWEST_GUESSES)  # a chat in each slot needs two pages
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
        """Unlikely uses take only a few pages from likely ones, and none from the latest prompt's."""
        guesses = self._pages_up_to(Use.GUESS)
        if use <= Use.GUESS and sum(page.holders > 0 for page in guesses) >= self._most_guesses:
            return False  # the call's other prompts come after this one
        if (victim := self._victim(use)) is None:
            return self.has_unused_page
        if use is Use.RECENT and len(self._pages_up_to(use)) >= RECENT_KEPT:
            return self.uses[victim] is use
        if self.uses[victim] <= max(use, Use.GUESS) or self._age(victim) > 1:
            return True
        return self._age(victim) > 0 and (use > Use.GUESS or len(guesses) < self._most_guesses)

    def take_for(self, use: Use) -> Page:
        return self._enter(self.take(self._victim(use)), use)

    def successor(self, old: Page) -> Page:
        """The same memory, for its one holder to change in place."""
        return self._enter(Page(old.number), Use.ANSWER)

    def release(self, page: Page) -> None:
        self._last_held[page.number] = self._prompts
        super().release(page)

    def recount(self, held: list[Page]) -> None:
        super().recount(held)
        self.uses = {page: self.uses[page] for page in held}

    def _enter(self, page: Page, use: Use) -> Page:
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
            self.idle, key=lambda page: (self._age(page), -_FIRST_TO_GO.index(self.uses[page])), default=None
        )
