"""Logits for callers that keep only token ids, and not sequences."""

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.model import Model
from kvpass.runtime.sequence import Sequence, common_length


class SlotPool:
    """Gives each row the slot that already holds the most of it, and runs the rest."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sequences: list[Sequence] = []

    def logits(self, rows: list[list[int]], wanted: list[int]) -> np.ndarray:
        """Of the last `wanted` tokens of each row, one row after another."""
        model, slots = self._model, self._model._interface.max_sequences
        asked = [(row, count) for row, count in zip(rows, wanted, strict=True) if count]
        if len(asked) > slots:
            raise KVPassError(
                f"{len(asked)} rows or beams need as many sequences; export with --max-sequences {len(asked)}"
            )
        if not asked:
            raise KVPassError("there are no tokens to run; give at least one")
        with model._using():
            while len(self._sequences) < len(asked):
                self._sequences.append(model.new_sequence())
            runs = []
            for sequence, (row, count) in zip(self._assign([row for row, _ in asked]), asked, strict=True):
                runs.append((sequence, model._token_ids(sequence._crop_to(row, count)), count))
            return model._append(runs)

    def _assign(self, rows: list[list[int]]) -> list[Sequence]:
        pairs = [(number, sequence) for number in range(len(rows)) for sequence in self._sequences]
        pairs.sort(key=lambda pair: -common_length(rows[pair[0]], pair[1]._tokens))
        chosen: dict[int, Sequence] = {}
        for number, sequence in pairs:
            if number not in chosen and sequence not in chosen.values():
                chosen[number] = sequence
        return [chosen[number] for number in range(len(rows))]
