"""The one loop: continuous batching, with chunked prefill.

A step is one call of the engine. It spends a budget of tokens, first on the requests that are decoding, then
on chunks of prompts in their order of arrival. When pages run out, the latest arrivals give theirs back, and
are run again later. The scheduler has no thread: whoever waits for a token takes the steps, for everybody.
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
_A_CHUNK = 16  # more tokens than a draft has
_WORTH_WAITING_FOR = 64  # tokens that a prompt shares with one that is being read


class _Work(NamedTuple):
    run: Run
    draft: list[int]


Plan = dict[Request, _Work]


def _is_reading_for(request: Request, tokens: list[int], other: Request, work: _Work) -> bool:
    """Whether `other` is about to put a prefix in the cache that `request` should wait for."""
    if other.salt != request.salt:
        return False
    if other.answer.prompt is request.answer.prompt:  # several answers to one prompt
        return not other.answer.ids
    is_long = len(work.run.tokens) >= _A_CHUNK
    return is_long and common_length(other.answer.prompt, tokens) >= _WORTH_WAITING_FOR


class Scheduler:
    """All but `submit` is for one who has a turn."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._arrivals: deque[Request] = deque()
        self._unfinished: dict[Request, None] = {}  # in their order of arrival
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._choosing: Request | None = None
        self._steps = 0
        self.preemptions = 0

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, request: Request) -> None:
        self._arrivals.append(request)

    def tidy(self) -> None:
        """Takes in new requests, and frees what finished and cancelled ones hold."""
        self._recovering(self._tidy)

    def step(self) -> None:
        self._recovering(self._step)

    def _recovering(self, work: Callable[[], None]) -> None:
        """An interrupt can come between any two lines, so all requests then start again from their tokens.

        Only one that was choosing a token is lost, and any in this step whose history is a client's.
        """
        try:
            work()
        except BaseException:
            for request in self._unfinished:
                if request is self._choosing or (request.is_lent and request.last_step == self._steps > 0):
                    request.fail(KVPassError("the answer was interrupted"))
                request.history = request.history if request.is_lent else None
            self._running = [each for each in self._unfinished if each.is_lent]
            self._waiting = deque(each for each in self._unfinished if not each.is_lent)
            self._cache.recount()
            self._cache.abandon_all(self)
            for request in self._running:  # one that was being planned has lost its recurrent state
                if request.history is not None and not request.is_over:
                    request.pending[:0] = request.history.recall()
            self._choosing = None
            raise

    def _tidy(self) -> None:
        while self._arrivals:
            if (request := self._arrivals[0]) not in self._unfinished:
                self._unfinished[request] = None
                (self._running if request.is_lent else self._waiting).append(request)
            self._arrivals.popleft()
        for request in [each for each in self._running if each.is_over]:
            self._running.remove(request)
            self._retire(request)
        self._skip_finished()
        self._cache.tidy()

    def _step(self) -> None:
        self._tidy()
        self._steps += 1
        state = (len(self._running), self.preemptions)
        if plan := self._plan():
            self._run(plan)
        elif state == (len(self._running), self.preemptions):
            self._refuse_one()
        self._tidy()

    def _skip_finished(self) -> None:
        while self._waiting and self._waiting[0].is_over:
            self._retire(self._waiting.popleft())

    def _retire(self, request: Request) -> None:
        if not request.answer.finish:
            request.answer.end("cancelled")
        request.stop_drafting()
        if request.history is not None and not request.is_lent:
            self._release(request)
        request.is_done = True
        del self._unfinished[request]

    def _release(self, request: Request) -> None:
        assert request.history is not None
        history, request.history = request.history, None
        self._cache.publish(history)
        self._cache.abandon(history)
        self._cache.tidy()

    def _plan(self) -> Plan:
        plan: Plan = {}
        decoding = sorted(
            (each for each in self._running if each.is_decoding), key=lambda each: each.last_step
        )
        reading = [each for each in self._running if not each.is_decoding]
        budget = self._cache.chunk_tokens
        for number, request in enumerate(decoding[:budget], 1):
            budget -= self._serve(request, max(budget - (len(decoding) - number), 1), plan)
        budget = min(budget, PROMPT_TOKENS_BESIDE_DECODING) if plan else budget
        for request in reading:
            budget -= self._serve(request, budget, plan)
        while budget and len(plan) == len(self._running) and (admitted := self._admit(plan)):
            budget -= self._serve(admitted, budget, plan)
        return plan

    def _admit(self, plan: Plan) -> Request | None:
        """The first that waits, if all its prompt fits."""
        cache = self._cache
        self._skip_finished()
        if not self._waiting or not cache.has_free_slot:
            return None
        request = self._waiting[0]
        tokens = request.answer.prompt + request.answer.ids
        can_share = cache.manifest.has_pages and request.sinks is None
        if can_share and any(_is_reading_for(request, tokens, *each) for each in plan.items()):
            return None
        history = cache.open(request.sinks, self)
        history.salt = request.salt
        cached = 0 if request.prepare else cache.adopt(history, tokens[: -request.wanted])
        if cached and not history.room and not self._running:  # its last page is shared, and none is free
            history.truncate(cached := 0)
        if not history.slot.can_hold(min(len(tokens), cache.context)):
            cache.abandon(history)
            cache.tidy()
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
            request.pending[:0] = history.recall()
        return request

    def _serve(self, request: Request, budget: int, plan: Plan) -> int:
        """Plans up to `budget` of its tokens, and gives their count."""
        if (history := request.history) is None or budget < 1 or request.is_over:
            return 0
        budget = min(budget, request.most_tokens)
        try:
            if history.must_evict:
                while not history.slot.can_hold(len(history.tokens) - history.block):
                    if not self._preempt_after(request, plan):
                        return 0
                request.pending[:0] = make_room(self._cache, history)
            while not history.room and self._preempt_after(request, plan):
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
        plan[request] = _Work(Run(history, tokens + draft, wanted), draft)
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

    def _preempt_after(self, request: Request, plan: Plan) -> bool:
        later = self._running[self._running.index(request) + 1 :]
        if not (victim := next((each for each in reversed(later) if not each.is_lent), None)):
            return False
        plan.pop(victim, None)
        self._running.remove(victim)
        self._release(victim)
        self._waiting.appendleft(victim)
        self.preemptions += 1
        return True

    def _refuse_one(self) -> None:
        """Nothing can run, so what is lacking is held by sequences that the scheduler cannot preempt."""
        if any(each.is_over for each in self._running):
            return
        if drafting := [each for each in self._running if each.proposer]:  # a draft may hold the pages
            drafting[-1].stop_drafting()
        elif self._running:
            self._running[-1].fail(CacheFullError(), "context")
        elif self._waiting and not self._waiting[0].is_over:
            try:
                self._cache.abandon(self._cache.open(owner=self))
            except KVPassError as error:
                self._waiting[0].fail(error)
            else:
                self._waiting[0].fail(CacheFullError(), "context")

    def _run(self, plan: Plan) -> None:
        greedy = not any(request.needs_logits for request in plan)
        try:
            rows = self._cache.call([work.run for work in plan.values()], greedy)
        except NotFiniteError as error:  # nothing was committed, so the others take the next step alone
            for request, (run, draft) in plan.items():
                run.history.keep_stored(len(run.history.tokens))
                request.pending[:0] = run.history.recall()
                if run.history.slot.number in error.slots and draft:
                    request.stop_drafting()
                elif run.history.slot.number in error.slots:
                    request.fail(NotFiniteError(error.slots))
            return
        except KVPassError as error:
            for request in plan:
                request.fail(error)
            return
        for request, work in plan.items():
            self._advance(request, work, rows[: work.run.wanted])
            rows = rows[work.run.wanted :]

    def _advance(self, request: Request, work: _Work, rows: np.ndarray) -> None:
        history, answer = work.run.history, request.answer
        is_reading = not request.is_decoding
        try:
            self._choosing = request
            request.take(len(work.run.tokens), rows, work.draft)
            self._choosing = None
            if is_reading:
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
