"""Times a loaded model's prefill and its greedy decoding."""

import statistics
import time
from dataclasses import dataclass

from kvpass.artifact.manifest import WEIGHTS_FILE
from kvpass.errors import KVPassError
from kvpass.runtime.model import Model

_PROMPT_TOKENS, _DECODED_TOKENS = 512, 32


@dataclass(frozen=True)
class Timing:
    prompt_tokens: int
    prefill_rate: float  # tokens a second
    decode_rate: float
    step_bytes: int  # of weights and cache that a decode step reads, on all devices together


def _step_bytes(model: Model, depth: int) -> int:
    manifest = model._manifest
    element = {"f32": 4, "int8": 1}.get(manifest.options["kv_dtype"], 2)
    rows = ((each, min(depth, each.ring_window or depth) / each.token_parts) for each in manifest.caches)
    cache = sum(each.elements / each.capacity * held * element for each, held in rows)
    return round(cache) + (manifest.interface.step_weight_bytes or manifest.files[WEIGHTS_FILE])


def time_model(model: Model, rounds: int) -> Timing:
    """The median of the rounds, after one that is not counted."""
    decoded = min(_DECODED_TOKENS, model.context // 2)
    count = min(_PROMPT_TOKENS, model.context - decoded)
    if not decoded:
        raise KVPassError("a context of one token leaves nothing to decode")
    prompt, times = [at % model._interface.vocab_size for at in range(count)], []
    for _ in range(rounds + 1):
        with model.new_sequence() as sequence:
            start = time.perf_counter()
            sequence.extend(prompt)
            middle = time.perf_counter()
            for token in prompt[:decoded]:
                sequence._run([token], 1, greedy=True)
            times.append((middle - start, time.perf_counter() - middle))
    prefill, decode = (statistics.median(each) for each in zip(*times[1:], strict=True))
    return Timing(count, count / prefill, decoded / decode, _step_bytes(model, count + decoded // 2))
