"""The one loop: continuous batching, with chunked prefill.

A step is one call of the engine. It spends a budget of tokens, first on the requests that are decoding, then
on chunks of prompts in their order of arrival. When pages run out, the latest arrivals are preempted, and
are recomputed later. The scheduler has no thread: whoever waits for a token takes the steps, for everybody.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.cache.appending import make_room
from kvpass.runtime.cache.cache import Cache, ContextFullError, Run
from kvpass.runtime.cache.history import common_length
from kvpass.runtime.cache.pages import CacheFullError
from kvpass.runtime.decoding.request import Request
from kvpass.runtime.device.batch import NotFiniteError

PROMPT_TOKENS_BESIDE_DECODING = 128  # in a step: few enough for short gaps, and enough for fast kernels
_MIN_CHUNK_TOKENS = 16  # more tokens than a draft has
_MIN_SHARED_TO_WAIT = 64  # tokens that a prompt shares with one that is in prefill


class _Work(NamedTuple):
    run: Run
    draft: list[int]


_Schedule = dict[Request, _Work]


def _is_prefilling_for(request: Request, tokens: list[int], other: Request, work: _Work) -> bool:
    """Whether `other` is about to put a prefix in the cache that `request` should wait for."""
    if other.salt != request.salt:
        return False
    if other.answer.prompt is request.answer.prompt:  # several answers to one prompt
        return not other.answer.ids
    is_long = len(work.run.tokens) >= _MIN_CHUNK_TOKENS
    return is_long and common_length(other.answer.prompt, tokens) >= _MIN_SHARED_TO_WAIT


class Scheduler:
    """Every method but `submit` needs the cache's lock held."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._arrivals: deque[Request] = deque()
        self._unfinished: dict[Request, None] = {}  # in their order of arrival
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._sampling: Request | None = None
        self._steps = 0
        self.preemptions = 0

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, request: Request) -> None:
        self._arrivals.append(request)

    def sweep(self) -> None:
        """Takes in new requests, and frees what finished and cancelled ones hold."""
        self._recovering(self._sweep)

    def step(self) -> None:
        self._recovering(self._step)

    def _recovering(self, work: Callable[[], None]) -> None:
        """An interrupt can come between any two lines, so all requests then start again from their tokens.

        Only the one that was sampling fails, and any in this step that borrows a client's history.
        """
        try:
            work()
        except BaseException:
            for request in self._unfinished:
                if request is self._sampling or (
                    request.borrows_history and request.last_step == self._steps > 0
                ):
                    request.fail(KVPassError("the answer was interrupted"))
                request.history = request.history if request.borrows_history else None
            self._running = [each for each in self._unfinished if each.borrows_history]
            self._waiting = deque(each for each in self._unfinished if not each.borrows_history)
            self._cache.recount()
            self._cache.close_all_later(self)
            for request in self._running:  # one that was being scheduled has lost its recurrent state
                if request.history is not None and not request.is_over:
                    request.pending[:0] = request.history.pop_uncached()
            self._sampling = None
            raise

    def _sweep(self) -> None:
        while self._arrivals:
            if (request := self._arrivals[0]) not in self._unfinished:
                self._unfinished[request] = None
                (self._running if request.borrows_history else self._waiting).append(request)
            self._arrivals.popleft()
        for request in [each for each in self._running if each.is_over]:
            self._running.remove(request)
            self._retire(request)
        self._skip_finished()
        self._cache.free_closed()

    def _step(self) -> None:
        self._sweep()
        self._steps += 1
        state = (len(self._running), self.preemptions)
        if schedule := self._schedule():
            self._run(schedule)
        elif state == (len(self._running), self.preemptions):
            self._break_deadlock()
        self._sweep()

    def _skip_finished(self) -> None:
        while self._waiting and self._waiting[0].is_over:
            self._retire(self._waiting.popleft())

    def _retire(self, request: Request) -> None:
        if not request.answer.finish:
            request.answer.end("cancelled")
        request.stop_drafting()
        if request.history is not None and not request.borrows_history:
            self._release(request)
        request.is_done = True
        del self._unfinished[request]

    def _release(self, request: Request) -> None:
        assert request.history is not None
        history, request.history = request.history, None
        self._cache.publish(history)
        self._cache.close_later(history)
        self._cache.free_closed()

    def _schedule(self) -> _Schedule:
        schedule: _Schedule = {}
        decoding = sorted(
            (each for each in self._running if each.is_decoding), key=lambda each: each.last_step
        )
        prefilling = [each for each in self._running if not each.is_decoding]
        budget = self._cache.chunk_tokens
        for number, request in enumerate(decoding[:budget], 1):
            budget -= self._schedule_request(request, max(budget - (len(decoding) - number), 1), schedule)
        budget = min(budget, PROMPT_TOKENS_BESIDE_DECODING) if schedule else budget
        for request in prefilling:
            budget -= self._schedule_request(request, budget, schedule)
        while budget and len(schedule) == len(self._running) and (admitted := self._admit(schedule)):
            budget -= self._schedule_request(admitted, budget, schedule)
        return schedule

    def _admit(self, schedule: _Schedule) -> Request | None:
        """Starts the first waiting request, if its whole prompt fits."""
        cache = self._cache
        self._skip_finished()
        if not self._waiting or not cache.has_free_slot:
            return None
        request = self._waiting[0]
        tokens = request.answer.prompt + request.answer.ids
        can_share = cache.manifest.has_pages and request.sinks is None
        if can_share and any(_is_prefilling_for(request, tokens, *each) for each in schedule.items()):
            return None
        history = cache.open(request.sinks, self)
        history.salt = request.salt
        cached = 0 if request.prepare else cache.adopt(history, tokens[: -request.wanted])
        if cached and not history.room and not self._running:  # its last page is shared, and none is free
            history.truncate(cached := 0)
        if not history.slot.can_hold(min(len(tokens), cache.context)):
            cache.close_later(history)
            cache.free_closed()
            return None
        request.history, request.pending = history, tokens[cached:]
        if not request.last_step:
            request.cached_tokens = cached
        self._running.append(self._waiting.popleft())
        if prepare := request.prepare:
            request.prepare = None
            try:
                request.cached_tokens = prepare(history)
            except KVPassError as error:
                request.fail(error)
                return None
            request.pending = history.crop_to(tokens)
            request.pending[:0] = history.pop_uncached()
        return request

    def _schedule_request(self, request: Request, budget: int, schedule: _Schedule) -> int:
        """Schedules up to `budget` of its tokens, and gives their count."""
        if (history := request.history) is None or budget < 1 or request.is_over:
            return 0
        budget = min(budget, request.most_tokens)
        try:
            if history.must_evict:
                while not history.slot.can_hold(len(history.tokens) - history.eviction_size):
                    if not self._preempt_after(request, schedule):
                        return 0
                request.pending[:0] = make_room(self._cache, history)
            while not history.room and self._preempt_after(request, schedule):
                pass
            draft = self._draft(request, min(budget, history.room) - len(request.pending))
            tokens = request.pending[: min(budget, history.room)]
            if not tokens:
                return 0
            history.slot.reserve(history.stored, history.stored + len(tokens) + len(draft), len(draft))
        except KVPassError as error:
            request.fail(error)
            return 0
        wanted = max(len(tokens) - max(len(request.pending) - request.wanted, 0), 0) + len(draft)
        schedule[request] = _Work(Run(history, tokens + draft, wanted), draft)
        request.last_step = self._steps
        return len(tokens) + len(draft)

    def _draft(self, request: Request, most: int) -> list[int]:
        if not request.proposer or most < 0 or request.history is None:
            return []
        answer, state = request.answer, request.history.slot.state
        most = 0 if state and not state.can_undo_draft else most
        try:
            draft = request.proposer.propose(answer.prompt + answer.ids, min(most, answer.tokens_left - 1))
        except (NotFiniteError, CacheFullError):
            request.stop_drafting()
            return []
        return draft[: max(request.history.room - len(request.pending), 0)]  # a model may draft for itself

    def _preempt_after(self, request: Request, schedule: _Schedule) -> bool:
        later = self._running[self._running.index(request) + 1 :]
        if not (victim := next((each for each in reversed(later) if not each.borrows_history), None)):
            return False
        schedule.pop(victim, None)
        self._running.remove(victim)
        self._release(victim)
        self._waiting.appendleft(victim)
        self.preemptions += 1
        return True

    def _break_deadlock(self) -> None:
        """Nothing can run, so the pages or slots are held by sequences that the scheduler cannot preempt."""
        if any(each.is_over for each in self._running):
            return
        if drafting := [each for each in self._running if each.proposer]:  # a draft may hold the pages
            drafting[-1].stop_drafting()
        elif self._running:
            self._running[-1].fail(CacheFullError(), "context")
        elif self._waiting and not self._waiting[0].is_over:
            try:
                self._cache.close_later(self._cache.open(owner=self))
            except KVPassError as error:
                self._waiting[0].fail(error)
            else:
                self._waiting[0].fail(CacheFullError(), "context")

    def _run(self, schedule: _Schedule) -> None:
        greedy = not any(request.needs_logits for request in schedule)
        try:
            rows = self._cache.call([work.run for work in schedule.values()], greedy)
        except NotFiniteError as error:  # nothing was committed, so the others run again in the next step
            for request, (run, draft) in schedule.items():
                run.history.limit_stored(len(run.history.tokens))
                request.pending[:0] = run.history.pop_uncached()
                if run.history.slot.number in error.slots and draft:
                    request.stop_drafting()
                elif run.history.slot.number in error.slots:
                    request.fail(NotFiniteError(error.slots))
            return
        except KVPassError as error:
            for request in schedule:
                request.fail(error)
            return
        for request, work in schedule.items():
            self._advance(request, work, rows[: work.run.wanted])
            rows = rows[work.run.wanted :]

    def _advance(self, request: Request, work: _Work, rows: np.ndarray) -> None:
        history, answer = work.run.history, request.answer
        is_prefilling = not request.is_decoding
        try:
            self._sampling = request
            request.advance(len(work.run.tokens), rows, work.draft)
            self._sampling = None
            if is_prefilling:
                self._cache.publish(history)
            if answer.finish or not work.run.wanted or not answer.ids:
                return
            if answer.ids[-1] >= self._cache.manifest.interface.vocab_size:
                raise KVPassError(
                    f"the model chose the token {answer.ids[-1]}, for which it has no embedding"
                )
            if history.sinks is None:
                self._cache.check_room(len(history), len(request.pending))
        except ContextFullError as error:
            request.fail(error, "context")
        except KVPassError as error:
            request.fail(error)
