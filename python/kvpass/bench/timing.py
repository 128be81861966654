"""Times a loaded model's prefill and its greedy decoding, and says how much work each is."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from kvpass.artifact.manifest import Manifest
from kvpass.errors import KVPassError
from kvpass.runtime.model import Model

_DECODED_TOKENS = 32


@dataclass(frozen=True)
class Timing:
    tokens: int  # in the prompt, or held before the decoding
    rates: list[float]  # tokens a second, in each round
    work: float  # for a token: operations in a prefill, and bytes read in decoding


def step_bytes(manifest: Manifest, depth: int) -> int:
    """Of weights and cache that a decode step reads, on all devices together."""
    rows = ((each, min(depth, each.window or depth) / each.token_parts) for each in manifest.caches)
    cache = sum(each.byte_size / each.capacity * held for each, held in rows)
    cache += sum(each.byte_size for each in manifest.states)
    return round(cache) + (manifest.interface.step_weight_bytes or manifest.weight_bytes)


def prefill_operations(manifest: Manifest, tokens: int) -> int:
    """Two for each multiply-add of a projection, and of a query with a key or value that it sees."""
    work = manifest.work
    attention = sum(
        each * sum(min(seen, window or seen) for seen in range(1, tokens + 1))
        for window, each in zip(work.windows, work.for_each_key, strict=False)
    )
    return 2 * (tokens * work.for_each_token + attention)


def _prompt(model: Model, count: int) -> list[int]:
    return [at % model.manifest.interface.vocab_size for at in range(count)]


def time_prefills(model: Model, lengths: list[int], rounds: int) -> Iterator[Timing]:
    for count in sorted({min(length, model.context) for length in lengths}):
        rates = []
        with model.new_sequence() as sequence:
            sequence.extend(_prompt(model, min(count, 2)))  # pages the weights in
            for _ in range(rounds):
                sequence.truncate(0)
                start = time.perf_counter()
                sequence.extend(_prompt(model, count))
                rates.append(count / (time.perf_counter() - start))
        yield Timing(count, rates, prefill_operations(model.manifest, count) / count)


def time_decoding(model: Model, depths: list[int], rounds: int) -> Iterator[Timing]:
    if not (steps := min(_DECODED_TOKENS, model.context // 2)):
        raise KVPassError("a context of one token leaves nothing to decode")
    for depth in sorted({min(each, model.context - steps) for each in depths}):
        rates = []
        with model.new_sequence() as sequence:
            for _ in range(rounds):
                sequence.extend(sequence.history.crop_to(_prompt(model, depth)))  # refills any sliding layer
                start = time.perf_counter()
                for token in _prompt(model, steps):
                    sequence.run([token], 1, greedy=True)
                rates.append(steps / (time.perf_counter() - start))
        yield Timing(depth, rates, step_bytes(model.manifest, depth + steps // 2))
