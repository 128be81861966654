"""Compares a loaded model's logits with reference logits."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, cycle, pairwise, takewhile

import numpy as np

from kvpass.artifact.manifest import Manifest
from kvpass.cache_types import KL_BOUNDS
from kvpass.runtime.device.batch import NotFiniteError
from kvpass.runtime.model import Model

LOGIT_BOUND = 2e-3  # with an f32 cache
ROUNDED_KL_BOUND = 1e-5  # with an f32 cache, where kernels round activations to 16-bit integers
INT8_KL_BOUND = 5e-3  # where they round any to int8, together with the cache
DECODED_TOKENS = 64
_CHUNK_LENGTHS = (5, 1, 18, 2, 37)
_GREEDY_LENGTHS = (1, 1, 1, 4, 1)  # one token and several take different code paths to the greedy token
_ROWS_AT_ONCE = 16  # in float64, with a large vocabulary


@dataclass(frozen=True)
class Comparison:
    tokens: int
    largest_error: float
    mean_kl: float
    agreeing_tokens: int
    largest_regret: float  # the reference's logit for its own greedy token, less that for the artifact's


@dataclass(frozen=True)
class Check:
    """Of something other than logits."""

    finding: str
    holds: bool


@dataclass(frozen=True)
class Verdict:
    phases: dict[str, Comparison]
    bound: str
    logits_match: bool
    checks: dict[str, Check] = field(default_factory=dict)
    advice: str | None = None
    loss: Comparison | None = None  # against the weights as they were before `--weights` quantised them

    @property
    def faults(self) -> list[str]:
        return ["logits"] * (not self.logits_match) + [
            name for name, each in self.checks.items() if not each.holds
        ]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    lowered = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(lowered - np.log(np.exp(lowered).sum(-1, keepdims=True)))


@np.errstate(invalid="ignore")
def compare(logits: np.ndarray, reference: np.ndarray) -> Comparison:
    errors, divergences, chosen = [], [], logits.argmax(-1)
    for start in range(0, len(logits), _ROWS_AT_ONCE):
        own, expected = (each[start : start + _ROWS_AT_ONCE] for each in (logits, reference))
        is_equal = own == expected  # a model may rule a token out with -inf
        errors.append(np.where(is_equal, 0, np.abs(own - expected)).max())
        own, expected = _log_softmax(own), _log_softmax(expected)
        divergences.append(
            np.where(is_equal & np.isneginf(own), 0, np.exp(expected) * (expected - own)).sum()
        )
    return Comparison(
        tokens=len(logits),
        largest_error=float(np.max(errors)),
        mean_kl=float(np.maximum(np.sum(divergences) / len(logits), 0)),
        agreeing_tokens=int((chosen == reference.argmax(-1)).sum()),
        largest_regret=float((reference.max(-1) - reference[np.arange(len(chosen)), chosen]).max()),
    )


def _cuts(start: int, end: int, lengths: tuple[int, ...]) -> list[int]:
    return [*takewhile(lambda cut: cut < end, accumulate(cycle(lengths), initial=start)), end]


def _feed(model: Model, ids: list[int], cuts: list[int], greedy: bool = False) -> np.ndarray:
    """The logits, or the greedy tokens, from the first cut on. After an overflow, they are NaN or -1."""
    found = (
        np.full((len(ids), 1), -1)
        if greedy
        else np.full((len(ids), model.manifest.interface.logit_count), np.nan, np.float32)
    )
    with model.new_sequence() as sequence, suppress(NotFiniteError):
        if cuts[0]:
            sequence.extend(ids[: cuts[0]])
        for start, end in pairwise(cuts):
            found[start:end] = sequence.run(ids[start:end], end - start, greedy).reshape(end - start, -1)
    return found[cuts[0] :]


def compare_phases(model: Model, ids: list[int], expected: np.ndarray) -> dict[str, Comparison]:
    """Each way of feeding the tokens. Decoding covers only the last few."""
    count = len(ids)
    cuts = {
        "prefill": [0, count],
        "chunked prefill": _cuts(0, count, _CHUNK_LENGTHS),
        "decode": _cuts(count - min(DECODED_TOKENS, (count + 1) // 2), count, (1,)),
    }
    return {phase: compare(_feed(model, ids, each), expected[each[0] :]) for phase, each in cuts.items()}


def check_greedy_tokens(model: Model, ids: list[int]) -> Check:
    """Greedy decoding takes its tokens from the device, and never sees the logits that are compared."""
    ids = ids[:DECODED_TOKENS]
    cuts = _cuts(0, len(ids), _GREEDY_LENGTHS)
    logits, tokens = _feed(model, ids, cuts), _feed(model, ids, cuts, greedy=True)
    right = int((np.take_along_axis(logits, tokens, -1)[:, 0] == logits.max(-1)).sum())
    return Check(f"{right}/{len(ids)} have the largest logit", right == len(ids))


def rounded_types(manifest: Manifest) -> set[str]:
    """All that any kernel rounds its inputs to."""
    named = [manifest.options.get("activations"), *manifest.arithmetic.values()]
    return {dtype for dtype in ("bf16", "int16", "int8") if dtype in named}


def kl_bound(manifest: Manifest) -> float | None:
    """None if nothing is rounded, so that each logit is bounded."""
    dtypes = rounded_types(manifest)
    if "int8" in dtypes:
        return INT8_KL_BOUND
    return KL_BOUNDS.get(manifest.kv_dtype, ROUNDED_KL_BOUND if dtypes else None)


def judge(phases: dict[str, Comparison], manifest: Manifest, logit_bound: float = LOGIT_BOUND) -> Verdict:
    if (bound := kl_bound(manifest)) is None:
        worst = np.max([(each.largest_error, each.largest_regret) for each in phases.values()])
        return Verdict(phases, f"every logit within {logit_bound:.2g}", bool(worst <= logit_bound))
    worst = np.max([each.mean_kl for each in phases.values()])
    return Verdict(phases, f"mean KL at most {bound:.0e}", bool(worst <= bound))
