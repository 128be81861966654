"""Appends any number of tokens to sequences, in as many calls as that takes."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.cache.cache import Cache, Run
from kvpass.runtime.cache.history import History
from kvpass.runtime.cache.pages import CacheFullError
from kvpass.runtime.cache.sinks import evict

# Each call gives a tenth of a large result, as two copies of a call's logits exist beside the whole.
_SHARE_OF_ROWS, _MIN_LOGIT_BYTES = 10, 2**22


@dataclass(slots=True)
class _Pending:
    history: History
    tokens: list[int]
    wanted: int
    done: int = 0


def make_room(cache: Cache, history: History) -> list[int]:
    """Evicts from a full history with sink tokens. Gives any tokens that must then be run again."""
    evict(
        history,
        cache.manifest.interface.largest_shift,
        lambda sinks: _run(cache, [_Pending(history, sinks, 0)]),
    )
    return history.pop_uncached()


def _next_call(cache: Cache, waiting: deque[_Pending], most_rows: int) -> list[Run]:
    runs: list[Run] = []
    budget = cache.chunk_tokens
    while waiting and budget and most_rows:
        head, history = waiting[0], waiting[0].history
        if history.must_evict:
            head.tokens[head.done : head.done] = make_room(cache, history)
        left = len(head.tokens) - head.done
        unwanted = max(left - head.wanted, 0)
        if not (count := min(left, budget, history.room, unwanted + most_rows)):
            break
        history.slot.reserve(history.stored, history.stored + count)
        runs.append(Run(history, head.tokens[head.done : head.done + count], max(count - unwanted, 0)))
        head.done, budget, most_rows = head.done + count, budget - count, most_rows - runs[-1].wanted
        if count < left:
            break
        waiting.popleft()
    if not runs:
        raise CacheFullError
    return runs


def _run(cache: Cache, pending: list[_Pending], greedy: bool = False) -> np.ndarray:
    waiting, rows = deque(each for each in pending if each.tokens), sum(each.wanted for each in pending)
    min_rows = _MIN_LOGIT_BYTES // (4 * cache.manifest.interface.logit_count) + len(pending)
    most_rows = max(rows // _SHARE_OF_ROWS, min_rows)
    results, filled = np.empty(0), 0
    while waiting:
        found = cache.call(_next_call(cache, waiting, most_rows), greedy)
        if len(found) == rows:
            results = found
        elif len(found):
            results = results if filled else np.empty((rows, *found.shape[1:]), found.dtype)
            results[filled : filled + len(found)] = found
            filled += len(found)
        del found
    return results


def _prepare_undo(cache: Cache, history: History, count: int) -> Callable[[], None] | None:
    """What has been evicted cannot be run again, so a call that may lose rows first copies them."""
    if history.sinks is None:
        return None
    may_slide = history.evicted and count > 1 and any(each.window for each in cache.manifest.caches)
    if len(history.tokens) + count <= cache.context and not may_slide:
        return None
    rerun_uncached(cache, history)
    copy = history.copy_to_host()
    return lambda: history.load(copy)


def append(cache: Cache, runs: list[Run], greedy: bool = False) -> np.ndarray:
    """Gives the wanted logits, or if `greedy` their best tokens. It changes nothing unless it succeeds."""
    cache.free_closed()
    for history, tokens, _ in runs:
        if history.sinks is None:
            cache.check_room(len(history), len(tokens))
    undos = [_prepare_undo(cache, history, len(tokens)) if tokens else None for history, tokens, _ in runs]
    before = [(len(history.tokens), history.pop_uncached()) for history, _, _ in runs]
    try:
        pending = [
            _Pending(run[0], lost + run[1], run[2]) for run, (_, lost) in zip(runs, before, strict=True)
        ]
        return _run(cache, pending, greedy)
    except BaseException as error:
        if not isinstance(error, KVPassError):
            cache.recount()
        for (history, _, _), (length, lost) in zip(runs, before, strict=True):
            history.tokens[length - len(lost) :] = lost
            history.limit_stored(length)
        for undo in filter(None, undos):
            undo()
        raise


def rerun_uncached(cache: Cache, history: History) -> None:
    """Runs again any of its tokens that the cache has lost."""
    append(cache, [Run(history, [], 0)])
