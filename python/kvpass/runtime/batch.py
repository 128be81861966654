"""The flat batch of tokens that the module takes, and the calls that it is cut into."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from kvpass.artifact.manifest import Interface
from kvpass.errors import KVPassError
from kvpass.runtime.engine import Engine

# Bounds the activations' memory, whatever the prompt's length.
_CHUNK_TOKENS = 512


def chunk_tokens(interface: Interface) -> int:
    """In a longer call, later tokens would take ring rows that earlier ones still attend to."""
    return min(_CHUNK_TOKENS, interface.ring_slack + 1) if interface.ring else _CHUNK_TOKENS


def _call(engine: Engine, greedy: bool, *lists: list[int]) -> np.ndarray:
    results = engine.choose(*lists) if greedy else engine.forward(*lists)
    for row in range(len(results)):
        # A NaN anywhere inside reaches every logit of its token.
        if results.item(row) < 0 if greedy else math.isnan(results.item(row, 0)):
            raise KVPassError(
                "the logits are not numbers; if the cache's type overflowed, export with --kv-dtype f32"
            )
    return results


class Batch:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._slots: list[int] = []
        self._indices: list[int] = []
        self._positions: list[int] = []
        self._rows: list[int] = []

    def add(self, tokens: Sequence[int], slot: int, index: int, position: int, wanted: int) -> None:
        """Consecutive tokens of one sequence. The logits of the last `wanted` will be kept."""
        self._tokens += tokens
        self._slots += [slot] * len(tokens)
        self._indices += range(index, index + len(tokens))
        self._positions += range(position, position + len(tokens))
        self._rows += range(len(self._tokens) - wanted, len(self._tokens))

    def run(self, engine: Engine, chunk: int, greedy: bool = False) -> np.ndarray:
        """Gives the wanted logits in the order of their tokens; if `greedy`, only the best token of each."""
        if len(self._tokens) <= chunk and self._rows:
            return _call(
                engine, greedy, self._tokens, self._slots, self._indices, self._positions, self._rows
            )
        results = []
        for start in range(0, len(self._tokens), chunk):
            lists = [
                each[start : start + chunk]
                for each in (self._tokens, self._slots, self._indices, self._positions)
            ]
            wanted = self._rows[bisect_left(self._rows, start) : bisect_left(self._rows, start + chunk)]
            rows = [row - start for row in wanted] or [len(lists[0]) - 1]  # the module needs one
            logits = _call(engine, greedy, *lists, rows)
            results.append(logits if wanted else logits[:0].copy())
        return results[0] if len(results) == 1 else np.concatenate(results or [np.empty(0)])
