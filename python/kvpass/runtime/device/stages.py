"""Cuts a call into micro-batches, so that the devices of `--split layers` work on several at once."""

import math
from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from kvpass.artifact.manifest import Manifest
from kvpass.cache_spec import CHUNK_TOKENS, ceil_div
from kvpass.runtime.device.batch import Inputs

# What one more call costs a stage in reading its weights again, as the tokens that take as long to compute.
_CALL_COST_ON_A_CPU, _CALL_COST_ON_A_GPU = 16, 128
_CHUNKS_FOR_EACH_STAGE, _MAX_CHUNKS = 4, 16


class MicroBatch(NamedTuple):
    inputs: Inputs
    rows: int  # of the batch's; where that is 0, `inputs` has a dummy row, as a call needs one


class Stages:
    def __init__(self, manifest: Manifest) -> None:
        self.count = manifest.interface.devices
        self._call_cost = _CALL_COST_ON_A_CPU if manifest.target.is_host else _CALL_COST_ON_A_GPU
        # The stages fill and drain in each step, so it should be long. Sliding pools have room for one chunk.
        chunks = min(_CHUNKS_FOR_EACH_STAGE * (self.count - 1), _MAX_CHUNKS)
        self.step_tokens = CHUNK_TOKENS * (1 if any(pool.window for pool in manifest.pools) else chunks)

    def cut(self, inputs: Inputs) -> list[MicroBatch]:
        """Anywhere, in order: a sequence's later tokens find its earlier ones in each stage's cache."""
        tokens, rows = len(inputs.tokens), inputs.rows
        # m micro-batches take (m + stages - 1) * (tokens / m + call cost). This m minimises that.
        best = round(math.sqrt(tokens * (self.count - 1) / self._call_cost))
        count, parts = min(max(best, ceil_div(tokens, CHUNK_TOKENS)), tokens), []
        for start, stop in pairwise(tokens * number // count for number in range(count + 1)):
            own = [row - start for row in rows[bisect_left(rows, start) : bisect_left(rows, stop)]]
            part = Inputs._make(each[start:stop] for each in inputs)._replace(rows=own or [0])
            parts.append(MicroBatch(part, len(own)))
        return parts
