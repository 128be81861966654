"""Attention sinks, as in StreamingLLM: a full cache keeps its first few tokens and its latest.

Attention sees only the distances between positions. So the latest tokens keep their positions, and their keys
move down the cache unchanged. The sinks depend on nothing else, and are run again at the positions before.
"""

from collections.abc import Callable

import numpy as np

from kvpass.runtime.cache.history import History, HostCopy


def evict(history: History, largest_shift: int, run: Callable[[list[int]], object]) -> None:
    """Makes room in a full history. `run` appends tokens to it."""
    sinks, block, old = history.sinks or 0, history.eviction_size, history.copy_to_host()
    tokens, latest = old.tokens[:sinks] + old.tokens[sinks + block :], len(old.tokens) - sinks - block
    history.truncate(0)
    if old.shift + block > largest_shift:  # angles would lose too much precision
        history.tokens, history.evicted = tokens, old.evicted + block
        return
    history.shift = old.shift + block
    if sinks:
        run(tokens[:sinks])
    first, layers = history.copy_to_host(), []
    for start, end in zip(first.layers, old.layers, strict=True):
        held = end["keys"].shape[1]
        layers.append(
            {part: np.hstack([start[part], end[part][:, held - latest :]]) for part in end}
            if held >= latest
            else end
        )
    min_rollback_length = max(old.min_rollback_length - block, first.min_rollback_length)
    history.load(HostCopy(tokens, min_rollback_length, layers, old.evicted + block, old.shift + block))
