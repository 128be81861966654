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

# A call's logits are held twice beside the whole result, so it gives only a share of a large one.
_SHARE_OF_ROWS, _ALWAYS_BYTES = 10, 2**22


@dataclass(slots=True)
class _Rest:
    history: History
    tokens: list[int]
    wanted: int
    done: int = 0


def make_room(cache: Cache, history: History) -> list[int]:
    """Evicts from a full history with sink tokens. Gives any tokens that must then be run again."""
    evict(
        history, cache.manifest.interface.largest_shift, lambda sinks: _run(cache, [_Rest(history, sinks, 0)])
    )
    return history.recall()


def _next_call(cache: Cache, waiting: deque[_Rest], most_rows: int) -> list[Run]:
    runs: list[Run] = []
    budget = cache.chunk_tokens
    while waiting and budget and most_rows:
        rest, history = waiting[0], waiting[0].history
        if history.must_evict:
            rest.tokens[rest.done : rest.done] = make_room(cache, history)
        left = len(rest.tokens) - rest.done
        unwanted = max(left - rest.wanted, 0)
        if not (count := min(left, budget, history.room, unwanted + most_rows)):
            break
        history.slot.reserve(history.stored, history.stored + count)
        runs.append(Run(history, rest.tokens[rest.done : rest.done + count], max(count - unwanted, 0)))
        rest.done, budget, most_rows = rest.done + count, budget - count, most_rows - runs[-1].wanted
        if count < left:
            break
        waiting.popleft()
    if not runs:
        raise CacheFullError
    return runs


def _run(cache: Cache, rests: list[_Rest], greedy: bool = False) -> np.ndarray:
    waiting, rows = deque(rest for rest in rests if rest.tokens), sum(rest.wanted for rest in rests)
    always = _ALWAYS_BYTES // (4 * cache.manifest.interface.logit_count) + len(rests)
    most_rows = max(rows // _SHARE_OF_ROWS, always)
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


def _undoing(cache: Cache, history: History, count: int) -> Callable[[], None] | None:
    """What has been evicted cannot be run again, so a call that may lose rows first copies them."""
    if history.sinks is None:
        return None
    may_slide = history.evicted and count > 1 and any(each.window for each in cache.manifest.caches)
    if len(history.tokens) + count <= cache.context and not may_slide:
        return None
    complete(cache, history)
    snapshot = history.snapshot()
    return lambda: history.load(snapshot)


def append(cache: Cache, runs: list[Run], greedy: bool = False) -> np.ndarray:
    """Gives the wanted logits, or if `greedy` their best tokens. It changes nothing unless it succeeds."""
    cache.tidy()
    for history, tokens, _ in runs:
        if history.sinks is None:
            cache.check_room(len(history), len(tokens))
    undos = [_undoing(cache, history, len(tokens)) if tokens else None for history, tokens, _ in runs]
    before = [(len(history.tokens), history.recall()) for history, _, _ in runs]
    try:
        rests = [_Rest(run[0], lost + run[1], run[2]) for run, (_, lost) in zip(runs, before, strict=True)]
        return _run(cache, rests, greedy)
    except BaseException as error:
        if not isinstance(error, KVPassError):
            cache.recount()
        for (history, _, _), (length, lost) in zip(runs, before, strict=True):
            history.tokens[length - len(lost) :] = lost
            history.keep_stored(length)
        for undo in filter(None, undos):
            undo()
        raise


def complete(cache: Cache, history: History) -> None:
    """Runs again any of its tokens that the cache has lost."""
    append(cache, [Run(history, [], 0)])
