"""A sequence without end, as in StreamingLLM: the cache keeps its first few tokens and its latest.

Attention sees only the distances between positions. So the latest tokens keep theirs, and their keys move
down the cache bit for bit; the first few, which depend on nothing else, are run again just before them.
"""

from collections.abc import Callable

import numpy as np

from kvpass.runtime.cache.history import History, Snapshot


def evict(history: History, largest_shift: int, run: Callable[[list[int]], object]) -> None:
    """Makes room in a full history. `run` appends tokens to it."""
    sinks, block, old = history.sinks or 0, history.block, history.snapshot()
    tokens, latest = old.tokens[:sinks] + old.tokens[sinks + block :], len(old.tokens) - sinks - block
    history.truncate(0)
    if old.shift + block > largest_shift:  # angles would lose too much precision
        history.tokens, history.evicted = tokens, old.evicted + block
        return
    history.shift = old.shift + block
    if sinks:
        run(tokens[:sinks])
    first, layers = history.snapshot(), []
    for start, end in zip(first.layers, old.layers, strict=True):
        held = end["keys"].shape[1]
        layers.append(
            {part: np.hstack([start[part], end[part][:, held - latest :]]) for part in end}
            if held >= latest
            else end
        )
    floor = max(old.floor - block, first.floor)
    history.load(Snapshot(tokens, floor, layers, old.evicted + block, old.shift + block))
