"""Holds an artifact's logits against eager transformers in float32, run without a cache."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from kvpass.artifact.manifest import TOKENIZER_FILE, Manifest, read_manifest
from kvpass.artifact.reference import Reference
from kvpass.artifact.vision import VISION_FILE
from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import find_checkpoint
from kvpass.frontend.hf_model import FLOAT_TYPES, load_model, refusing
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.frontend.vision import as_pixel_values
from kvpass.ir.quantised import QuantisedTensor, plain
from kvpass.planning.cache import SCALED_COLUMNS
from kvpass.planning.quantisation import AT_EXPORT
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.comparison import (
    DECODED_TOKENS,
    LOGIT_BOUND,
    Comparison,
    Verdict,
    compare,
    compare_phases,
    judge,
    rounds_activations,
)
from kvpass.runtime.model import Model, load
from kvpass.runtime.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ALLOWANCE = 4  # times an error that the reference shows itself
_TEXT = (
    "The ferry left at 6:40, before the bakery had opened, and Marta counted the buoys as they passed: "
    "red, green, red. Why do harbours use those two colours? Her father, who had sailed for thirty years, "
    "said that it depends on which side of the world you are on.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Water boils at a lower temperature on a mountain because the air presses on it less. "
    "At 3,000 metres an egg therefore needs longer, and tea never tastes quite right. "
)


def _sample_ids(folder: Path, manifest: Manifest, count: int) -> list[int]:
    if TOKENIZER_FILE not in manifest.files:
        return list(np.random.default_rng(0).integers(manifest.interface.vocab_size, size=count).tolist())
    return Tokenizer(folder, manifest).encode(_TEXT * (count // 50 + 1), raw=True)[:count]


def _as_cached(heads: torch.Tensor, kv_dtype: str) -> torch.Tensor:
    if kv_dtype != "int8":
        return heads.to(FLOAT_TYPES[kv_dtype]).to(heads.dtype)
    groups = [
        (each, each.abs().amax(-1, True).clamp(min=1e-30) / 127) for each in heads.split(SCALED_COLUMNS, -1)
    ]
    return torch.cat([(each / scale).round() * scale for each, scale in groups], -1)


def _reference_logits(reference: Any, ids: list[int], kv_dtype: str | None = None) -> np.ndarray:
    class RoundingCache(transformers.DynamicCache):
        def update(self, keys: Any, values: Any, *rest: Any, **more: Any) -> Any:
            return super().update(
                *(_as_cached(each, kv_dtype or "f32") for each in (keys, values)), *rest, **more
            )

    cache = {"use_cache": False} if kv_dtype is None else {"cache": RoundingCache(config=reference.config)}
    with torch.no_grad(), refusing("transformers cannot run the model"):
        return np.asarray(reference(torch.tensor([ids]), **cache).logits[0].numpy())


def _image_phase(model: Model, reference: Any, ids: list[int]) -> dict[str, Comparison]:
    """The text after one tile of noise."""
    settings = model._images.settings
    text = [token for token in ids if token != settings.image_token][:DECODED_TOKENS]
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
    return load_model(checkpoint, torch.float32)


def _round_weights(reference: Any, weights: str) -> None:
    """Rounding that --weights asked for is no fault of the compiler's."""
    stored = StoredWeights(reference, weights)
    for key, tensor in reference.state_dict().items():
        if isinstance(tensor, QuantisedTensor):
            reference.load_state_dict({key: plain(tensor)}, strict=False, assign=True)
        elif stored.canonical_key(key) == key:  # tied weights are rounded once
            rounded = stored.read(key)
            if isinstance(rounded, QuantisedTensor) or rounded.dtype != tensor.dtype:
                tensor.copy_(plain(rounded))


class Verifier:
    """Runs transformers on the artifact's checkpoint."""

    def __init__(self, folder: Path, model: str | None, tokens: int, trust_remote_code: bool) -> None:
        self._folder, self._manifest = folder, (manifest := read_manifest(folder))
        self._kv_dtype = manifest.options["kv_dtype"]
        self._ids = _sample_ids(
            folder, manifest, min(whole_number(tokens, "--tokens", 1), manifest.interface.context)
        )
        self._reference = _load_reference(manifest, model, trust_remote_code)
        weights = manifest.options["weights"]
        self._original = _reference_logits(self._reference, self._ids) if weights in AT_EXPORT else None
        _round_weights(self._reference, weights)
        self._expected = _reference_logits(self._reference, self._ids)
        if self._expected.shape[1] != manifest.interface.logit_count:
            raise KVPassError("the checkpoint and the artifact have different vocabularies")

    def save_reference(self) -> Path:
        bound = self._logit_bound() if self._kv_dtype == "f32" else LOGIT_BOUND
        return Reference(self._ids, self._expected, bound).write(self._folder, self._manifest)

    def verify(self, **hardware: Any) -> Verdict:
        with load(self._folder, **hardware) as loaded:
            phases = compare_phases(loaded, self._ids, self._expected)
            if VISION_FILE in self._manifest.files:
                phases |= _image_phase(loaded, self._reference, self._ids)
            loss = None
            if self._original is not None:
                with loaded.new_sequence() as sequence:
                    loss = compare(sequence.extend(self._ids, all_logits=True), self._original)
        verdict = judge(phases, self._manifest)
        if not verdict.matches and self._kv_dtype != "f32":
            verdict = replace(verdict, advice=self._advice(phases))
        elif not verdict.matches and rounds_activations(self._manifest):
            verdict = replace(
                verdict, advice="the kernels round activations; --activations f32 rules that out"
            )
        elif not verdict.matches:
            verdict = judge(phases, self._manifest, self._logit_bound())
        return replace(verdict, loss=loss)

    def _logit_bound(self) -> float:
        own_error = np.abs(_reference_logits(self._reference.double(), self._ids) - self._expected).max()
        return max(LOGIT_BOUND, _ALLOWANCE * float(own_error))

    def _advice(self, phases: dict[str, Comparison]) -> str:
        kv_dtype, rounded = self._kv_dtype, _reference_logits(self._reference, self._ids, self._kv_dtype)
        own = max(
            compare(rounded[-each.tokens :], self._expected[-each.tokens :]).mean_kl
            for each in phases.values()
        )
        return f"rounding transformers' own keys and values to {kv_dtype} gives a mean KL of {own:.1e}, " + (
            f"so this model does not bear a cache in {kv_dtype}: export it with --kv-dtype f32"
            if np.max([each.mean_kl for each in phases.values()]) <= _ALLOWANCE * own
            else "so the cache's type does not explain the mismatch"
        )
