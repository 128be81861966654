"""Log-probabilities, from the model's own logits: before any penalty, constraint or temperature."""

from typing import NamedTuple

import numpy as np

from kvpass.runtime.decoding.sampling import most_likely

MAX_ALTERNATIVES = 20


class Logprobs(NamedTuple):
    logprob: float
    top_logprobs: dict[int, float]  # by token, the likeliest first


def logprobs_of(logits: np.ndarray, token: int, alternatives: int) -> Logprobs:
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum()))
    likeliest = most_likely(shifted, alternatives).tolist() if alternatives else []
    own = float(shifted[token]) if token < len(logits) else -np.inf  # a prompt may have more tokens
    return Logprobs(own - total, {each: float(shifted[each]) - total for each in likeliest})
