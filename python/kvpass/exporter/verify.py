"""Holds an artifact's logits against eager transformers in float32, run without a cache."""

import logging
from dataclasses import dataclass
from itertools import accumulate, cycle, pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from kvpass.artifact.manifest import TOKENIZER_FILE, Manifest, read_manifest
from kvpass.artifact.vision import VISION_FILE
from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import find_checkpoint
from kvpass.frontend.hf_model import StoredWeights, load_model, refusing
from kvpass.frontend.vision import as_pixel_values
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.model import Model, load
from kvpass.runtime.tokenizer import Tokenizer

log = logging.getLogger(__name__)

LOGIT_BOUND = 2e-3  # with an f32 cache
KL_BOUNDS = {"f16": 1e-4, "bf16": 5e-4}
_CACHE_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
_ALLOWANCE = 4  # times an error that the reference shows itself
_CHUNK_LENGTHS = (5, 1, 18, 2, 37)
_DECODED_TOKENS = 32
_TEXT = (
    "The ferry left at 6:40, before the bakery had opened, and Marta counted the buoys as they passed: "
    "red, green, red. Why do harbours use those two colours? Her father, who had sailed for thirty years, "
    "said that it depends on which side of the world you are on.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Water boils at a lower temperature on a mountain because the air presses on it less. "
    "At 3,000 metres an egg therefore needs longer, and tea never tastes quite right. "
)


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


def compare(logits: np.ndarray, reference: np.ndarray) -> Comparison:
    own, expected = (torch.from_numpy(each).double().log_softmax(-1) for each in (logits, reference))
    chosen = logits.argmax(-1)
    return Comparison(
        tokens=len(logits),
        largest_error=float(np.abs(logits - reference).max()),
        mean_kl=float((expected.exp() * (expected - own)).sum(-1).mean().clamp(min=0)),
        agreeing_tokens=int((chosen == reference.argmax(-1)).sum()),
        largest_regret=float((reference.max(-1) - reference[np.arange(len(chosen)), chosen]).max()),
    )


def _sample_ids(folder: Path, manifest: Manifest, count: int) -> list[int]:
    if TOKENIZER_FILE not in manifest.files:
        return list(np.random.default_rng(0).integers(manifest.interface.vocab_size, size=count).tolist())
    return Tokenizer(folder, manifest).encode(_TEXT * (count // 50 + 1), raw=True)[:count]


def _run_phases(model: Model, ids: list[int]) -> dict[str, np.ndarray]:
    """The logits of the last tokens that each way of feeding them gives."""
    count, decoded = len(ids), min(_DECODED_TOKENS, (len(ids) + 1) // 2)
    chunk_ends = takewhile(lambda end: end < count, accumulate(cycle(_CHUNK_LENGTHS)))
    cuts = {
        "prefill": [0, count],
        "chunked prefill": [0, *chunk_ends, count],
        "decode": range(count - decoded, count + 1),
    }
    logits = {}
    for phase, ends in cuts.items():
        with model.new_sequence() as sequence:
            if ends[0]:
                sequence.extend(ids[: ends[0]])
            runs = [sequence.extend(ids[start:end], all_logits=True) for start, end in pairwise(ends)]
            logits[phase] = np.concatenate(runs)
    return logits


def _reference_logits(reference: Any, ids: list[int], cache_dtype: torch.dtype | None = None) -> np.ndarray:
    class RoundingCache(transformers.DynamicCache):
        def update(self, keys: Any, values: Any, *rest: Any, **more: Any) -> Any:
            return super().update(
                *(each.to(cache_dtype).to(each.dtype) for each in (keys, values)), *rest, **more
            )

    cache = {"use_cache": False} if cache_dtype is None else {"cache": RoundingCache(config=reference.config)}
    with torch.no_grad(), refusing("transformers cannot run the model"):
        return np.asarray(reference(torch.tensor([ids]), **cache).logits[0].numpy())


def _image_phase(model: Model, reference: Any, ids: list[int]) -> dict[str, Comparison]:
    """The text after one tile of noise."""
    settings = model._images.settings
    text = [token for token in ids if token != settings.image_token][:_DECODED_TOKENS]
    prompt = [settings.image_token] * settings.tokens_per_tile + text
    if len(prompt) > model.context:
        log.warning("the context is too short for an image, so the vision tower is not checked")
        return {}
    tiles = np.random.default_rng(0).uniform(-1, 1, (1, *settings.tile_shape)).astype(np.float32)
    with model.new_sequence() as sequence:
        logits = sequence.extend(model._images.embed(prompt, tiles), all_logits=True)
    pixels = as_pixel_values(reference.config, torch.from_numpy(tiles))
    with torch.no_grad(), refusing("transformers cannot run the model"):
        expected = reference(input_ids=torch.tensor([prompt]), pixel_values=pixels, use_cache=False).logits[0]
    return {"after an image": compare(logits[-len(text) :], expected[-len(text) :].numpy())}


def _load_reference(manifest: Manifest, model: str | None, trust_remote_code: bool) -> Any:
    source, ran_own_code = manifest.source, manifest.options.get("trust_remote_code") is True
    if ran_own_code and not trust_remote_code:  # a manifest cannot give that consent
        raise KVPassError("the reference is the model's own code, which only --trust-remote-code runs")
    try:
        where = (model, None) if model else (source.model, source.revision or None)
        checkpoint = find_checkpoint(*where, trust_remote_code=ran_own_code)
    except KVPassError as error:
        raise KVPassError(f"{error}; --model says where the artifact's checkpoint is") from error
    if checkpoint.identity() != source.identity:
        log.info("note: the files of %s are not those that were exported", checkpoint.name)
    reference = load_model(checkpoint, torch.float32)
    # Rounding that --weights asked for is no fault of the compiler's.
    stored = StoredWeights(reference, manifest.options["weights"])
    for key, tensor in reference.state_dict().items():
        if (rounded := stored.read(key)).dtype != tensor.dtype:
            tensor.copy_(rounded)
    return reference


def verify(
    folder: Path,
    model: str | None = None,
    tokens: int = 192,
    threads: int | None = None,
    trust_remote_code: bool = False,
) -> Verdict:
    manifest = read_manifest(folder)
    ids = _sample_ids(folder, manifest, min(whole_number(tokens, "--tokens", 1), manifest.interface.context))
    reference = _load_reference(manifest, model, trust_remote_code)
    expected = _reference_logits(reference, ids)
    if expected.shape[1] != manifest.interface.logit_count:
        raise KVPassError("the checkpoint and the artifact have different vocabularies")
    with load(folder, threads=threads) as loaded:
        phases = {
            name: compare(each, expected[-len(each) :]) for name, each in _run_phases(loaded, ids).items()
        }
        if VISION_FILE in manifest.files:
            phases |= _image_phase(loaded, reference, ids)

    kv_dtype = manifest.options["kv_dtype"]
    if kv_dtype == "f32":
        worst, bound = (
            np.max([(each.largest_error, each.largest_regret) for each in phases.values()]),
            LOGIT_BOUND,
        )
        if worst > bound:
            bound = max(
                bound, _ALLOWANCE * float(np.abs(_reference_logits(reference.double(), ids) - expected).max())
            )
        return Verdict(phases, f"every logit within {bound:.2g}", bool(worst <= bound))

    worst, bound, advice = np.max([each.mean_kl for each in phases.values()]), KL_BOUNDS[kv_dtype], None
    if worst > bound:
        rounded = _reference_logits(reference, ids, _CACHE_DTYPES[kv_dtype])
        own = max(
            compare(rounded[-each.tokens :], expected[-each.tokens :]).mean_kl for each in phases.values()
        )
        advice = (
            f"rounding transformers' own keys and values to {kv_dtype} gives a mean KL of {own:.1e}, "
            + (
                f"so this model does not bear a cache in {kv_dtype}: export it with --kv-dtype f32"
                if worst <= _ALLOWANCE * own
                else "so the cache's type does not explain the mismatch"
            )
        )
    return Verdict(phases, f"mean KL at most {bound:.0e}", bool(worst <= bound), advice)
