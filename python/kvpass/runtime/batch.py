"""The flat batch of tokens that the module takes, and the calls that it is cut into."""

from bisect import bisect_left
from collections.abc import Collection, Sequence

import numpy as np

from kvpass.artifact.manifest import Interface
from kvpass.errors import KVPassError
from kvpass.runtime.engine import Engine

# Bounds the activations' memory, whatever the prompt's length.
_CHUNK_TOKENS = 512


class NotFiniteError(KVPassError):
    def __init__(self, slots: Collection[int], whose: str = "the") -> None:
        super().__init__(
            f"{whose} logits are not numbers; if the cache's type overflowed, export with --kv-dtype f32"
        )
        self.slots = set(slots)


def chunk_tokens(interface: Interface) -> int:
    """In a longer call, later tokens would take ring rows that earlier ones still attend to."""
    return min(_CHUNK_TOKENS, interface.ring_slack + 1) if interface.ring else _CHUNK_TOKENS


def _call(engine: Engine, greedy: bool, *lists: list[int]) -> np.ndarray:
    if greedy:
        results = engine.choose(*lists)
        faulty = [row for row, token in enumerate(results.tolist()) if token < 0]
    else:
        results = engine.forward(*lists)
        faulty = np.flatnonzero(~np.isfinite(results.max(-1))).tolist()  # a NaN wins
    if faulty:
        _, slots, *_, rows = lists
        raise NotFiniteError([slots[rows[row]] for row in faulty])
    return results


class Batch:
    """An overflow is stored as a NaN, which reaches the logits of each token that sees it.

    So in every run of `window` tokens, which is the model's shortest, the last one's logits are checked.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self._tokens: list[int] = []
        self._slots: list[int] = []
        self._indices: list[int] = []
        self._positions: list[int] = []
        self._wanted: list[int] = []
        self._checked: list[int] = []  # the wanted rows too

    def add(self, tokens: Sequence[int], slot: int, index: int, position: int, wanted: int) -> None:
        """Consecutive tokens of one sequence. The logits of the last `wanted` will be kept."""
        start = len(self._tokens)
        self._tokens += tokens
        self._slots += [slot] * len(tokens)
        self._indices += range(index, index + len(tokens))
        self._positions += range(position, position + len(tokens))
        end = len(self._tokens)
        self._wanted += range(end - wanted, end)
        first = end - max(wanted, 1)
        self._checked += [
            *range(start + self._window - 1, first, self._window),
            *range(max(first, start), end),
        ]

    def run(self, engine: Engine, chunk: int, greedy: bool = False) -> np.ndarray:
        """Gives the wanted logits in the order of their tokens; if `greedy`, only the best token of each."""
        lists = (self._tokens, self._slots, self._indices, self._positions)
        if len(self._tokens) <= chunk and len(self._wanted) == len(self._checked) > 0:
            return _call(engine, greedy, *lists, self._wanted)
        results = []
        for start in range(0, len(self._tokens), chunk):
            end = min(start + chunk, len(self._tokens))
            checked, wanted = (
                [row - start for row in rows[bisect_left(rows, start) : bisect_left(rows, end)]]
                for rows in (self._checked, self._wanted)
            )
            rows = checked or [end - start - 1]  # the module needs one
            found = _call(engine, greedy, *(each[start:end] for each in lists), rows)
            results.append(found if len(wanted) == len(rows) else found[np.isin(rows, wanted)])
        return results[0] if len(results) == 1 else np.concatenate(results or [np.empty(0)])
