"""Holds a loaded model's logits against reference logits. Needs only NumPy."""

from dataclasses import dataclass
from itertools import accumulate, cycle, pairwise, takewhile

import numpy as np

from kvpass.artifact.manifest import Manifest
from kvpass.runtime.model import Model

LOGIT_BOUND = 2e-3  # with an f32 cache
KL_BOUNDS = {"f16": 1e-4, "bf16": 5e-4, "int8": 2e-3}
ROUNDED_KL_BOUND = 1e-5  # with an f32 cache, where kernels round activations to 16-bit integers
DECODED_TOKENS = 32
_CHUNK_LENGTHS = (5, 1, 18, 2, 37)


@dataclass(frozen=True)
class Comparison:
    tokens: int
    largest_error: float
    mean_kl: float
    agreeing_tokens: int
    largest_regret: float  # how much less the reference likes the artifact's greedy token than its own


@dataclass(frozen=True)
class Verdict:
    phases: dict[str, Comparison]
    bound: str
    matches: bool
    advice: str | None = None
    loss: Comparison | None = None  # against the weights as they were before `--weights` quantised them


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    lowered = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(lowered - np.log(np.exp(lowered).sum(-1, keepdims=True)))


def compare(logits: np.ndarray, reference: np.ndarray) -> Comparison:
    own, expected, chosen = _log_softmax(logits), _log_softmax(reference), logits.argmax(-1)
    return Comparison(
        tokens=len(logits),
        largest_error=float(np.abs(logits - reference).max()),
        mean_kl=float(np.maximum((np.exp(expected) * (expected - own)).sum(-1).mean(), 0)),
        agreeing_tokens=int((chosen == reference.argmax(-1)).sum()),
        largest_regret=float((reference.max(-1) - reference[np.arange(len(chosen)), chosen]).max()),
    )


def compare_phases(model: Model, ids: list[int], expected: np.ndarray) -> dict[str, Comparison]:
    """Each way of feeding the tokens. Decoding covers only the last few."""
    count, decoded = len(ids), min(DECODED_TOKENS, (len(ids) + 1) // 2)
    chunk_ends = takewhile(lambda end: end < count, accumulate(cycle(_CHUNK_LENGTHS)))
    cuts = {
        "prefill": [0, count],
        "chunked prefill": [0, *chunk_ends, count],
        "decode": range(count - decoded, count + 1),
    }
    phases = {}
    for phase, ends in cuts.items():
        with model.new_sequence() as sequence:
            if ends[0]:
                sequence.extend(ids[: ends[0]])
            runs = [sequence.extend(ids[start:end], all_logits=True) for start, end in pairwise(ends)]
        phases[phase] = compare(np.concatenate(runs), expected[ends[0] :])
    return phases


def rounds_activations(manifest: Manifest) -> bool:
    return manifest.options.get("activations") == "int16"


def judge(phases: dict[str, Comparison], manifest: Manifest, logit_bound: float = LOGIT_BOUND) -> Verdict:
    kv_dtype = manifest.options["kv_dtype"]
    if kv_dtype == "f32" and not rounds_activations(manifest):
        worst = np.max([(each.largest_error, each.largest_regret) for each in phases.values()])
        return Verdict(phases, f"every logit within {logit_bound:.2g}", bool(worst <= logit_bound))
    worst, bound = (
        np.max([each.mean_kl for each in phases.values()]),
        KL_BOUNDS.get(kv_dtype, ROUNDED_KL_BOUND),
    )
    return Verdict(phases, f"mean KL at most {bound:.0e}", bool(worst <= bound))
