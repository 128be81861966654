"""What prefix caching and chunked prefill give, against the plain prefill of the same prompt."""

import time
from argparse import Namespace
from itertools import pairwise

from rounds import random_ids, ratio_of
from systems import artifact

import kvpass
from kvpass.runtime.model import Model

PROMPT_TOKENS = 2000


def _first_token_seconds(model: Model, prompt: list[int]) -> float:
    start = time.perf_counter()
    list(model.generate(prompt, max_tokens=1))
    return time.perf_counter() - start


def _longest_gap(model: Model, prompt: list[int]) -> float:
    """Between one answer's tokens, while the prompt is read for another."""
    decoding = model.generate(random_ids(16), max_tokens=1000, min_new_tokens=1000)
    next(decoding)
    reading = model.generate(prompt, max_tokens=1)
    reading.start()
    times = [time.perf_counter()]
    while reading.finish_reason is None:
        next(decoding)
        times.append(time.perf_counter())
    decoding.close()
    return max(later - earlier for earlier, later in pairwise(times))


def scheduling(arguments: Namespace) -> dict[str, list[float]]:
    """Seconds, in each round."""
    found: dict[str, list[float]] = {"prefill": [], "repeated prompt": [], "longest gap": []}
    with kvpass.load(artifact(arguments.model), threads=arguments.threads, max_sequences=2) as model:
        _first_token_seconds(model, random_ids(16))  # pages the weights in
        for number in range(1, arguments.rounds + 1):
            prompt = random_ids(PROMPT_TOKENS, 2 * number)
            found["prefill"].append(_first_token_seconds(model, prompt))
            found["repeated prompt"].append(_first_token_seconds(model, prompt))
            found["longest gap"].append(_longest_gap(model, random_ids(PROMPT_TOKENS, 2 * number + 1)))
    print(f"{f'a prompt of {PROMPT_TOKENS} tokens':28}{'seconds':>9}  prefill over that; quartiles")
    for name, seconds in found.items():
        print(f"  {name:26}{sorted(seconds)[len(seconds) // 2]:9.3f}{ratio_of(found['prefill'], seconds)}")
    return found
