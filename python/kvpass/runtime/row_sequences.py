"""Logits for callers that keep only token ids, and not sequences."""

from contextlib import ExitStack, closing
from typing import cast

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import token_ids
from kvpass.runtime.cache.history import History, common_length
from kvpass.runtime.decoding.logits_request import LogitsRequest
from kvpass.runtime.model import Model
from kvpass.runtime.sequence import Sequence


class RowSequences:
    """Gives each row the sequence that already holds the most of it, and runs the rest."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sequences: list[Sequence] = []

    def logits(self, rows: list[list[int]], wanted: list[int]) -> np.ndarray:
        """Of the last `wanted` tokens of each row, one row after another."""
        cache, vocab_size = self._model.cache, self._model.manifest.interface.vocab_size
        asked = [(row, count) for row, count in zip(rows, wanted, strict=True) if count]
        if not asked:
            raise KVPassError("there are no tokens to run; give at least one")
        for row, _ in asked:
            cache.check_room(0, len(token_ids(row, vocab_size)))
        with cache.lock.held(), ExitStack() as stack:
            histories = self._histories([row for row, _ in asked])
            streams = [
                stack.enter_context(closing(self._model.stream(LogitsRequest(*row, each))))
                for each, row in zip(histories, asked, strict=True)
            ]
            for stream in streams:
                stream.start()
            return np.concatenate([cast(np.ndarray, rows) for stream in streams for rows in stream])

    def _histories(self, rows: list[list[int]]) -> list[History | None]:
        """With more rows than slots, all are None: the rows queue, and rely on the prefix cache."""
        if len(rows) <= self._model.cache.slots:
            self._sequences = self._assign(rows)
            return [each.history for each in self._sequences]
        while self._sequences:
            self._sequences.pop().close()
        return [None] * len(rows)

    def _assign(self, rows: list[list[int]]) -> list[Sequence]:
        """Beams that go on from one sequence fork it."""
        known = self._sequences or [self._model.new_sequence()]
        best = [max(known, key=lambda each: common_length(row, each.history.tokens)) for row in rows]
        self._sequences = list(dict.fromkeys(best))
        for sequence in known:
            if sequence not in best:
                sequence.close()
        return [each.fork() if each in best[:at] else each for at, each in enumerate(best)]
