"""Holds an artifact's logits against eager transformers in float32, run without a cache."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from kvpass.artifact.manifest import Manifest, read_manifest
from kvpass.artifact.reference import Reference
from kvpass.artifact.vision import VISION_FILE
from kvpass.bench.comparison import (
    DECODED_TOKENS,
    LOGIT_BOUND,
    Check,
    Comparison,
    Verdict,
    check_greedy_tokens,
    compare,
    compare_phases,
    judge,
    rounded_types,
)
from kvpass.errors import KVPassError
from kvpass.exporter.progress import warn
from kvpass.exporter.rounding import as_cached
from kvpass.exporter.sample_texts import VERIFICATION, sample_ids
from kvpass.exporter.verify_text import check_end_tokens, check_greedy_answer, check_prompt_ids
from kvpass.frontend.adapter import merge_adapter
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.frontend.digests import Digests
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.frontend.hf_model import load_model, refusing
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.frontend.text import load_text_format
from kvpass.frontend.text_files import end_tokens_of, generation_config_of
from kvpass.frontend.vision import as_pixel_values
from kvpass.quantisation.config import AT_EXPORT
from kvpass.quantisation.tensor import QuantisedTensor, plain
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.device.batch import NotFiniteError
from kvpass.runtime.device.sizes import choose_sizes
from kvpass.runtime.model import Model, load

log = logging.getLogger(__name__)

_ALLOWANCE = 4  # times an error that the reference shows itself
_FEWEST_TOKENS = 192
_BEYOND_A_WINDOW = 96  # a page, and what is kept for a crop
_LONGEST_WINDOW = 4096  # that is crossed unasked; the reference's time and memory grow with its square
_ROUNDED_ACTIVATIONS = "the kernels round activations; --activations f32 rules that out"
_CHANGED = "the artifact has edited IR or added passes, which may have changed the model"


def _token_count(manifest: Manifest, asked: int | None, context: int | None = None) -> int:
    """By default, the decoded tokens follow a whole chunk of the prefill, and the freeing of a page."""
    context = choose_sizes(manifest, context, None, None).context
    windows = [each for each in manifest.work.windows if 0 < each < context]
    if asked is None:
        laps = [each + _BEYOND_A_WINDOW for each in windows if each <= _LONGEST_WINDOW]
        asked = max(_FEWEST_TOKENS, *(each + 1 + DECODED_TOKENS for each in [manifest.chunk_tokens, *laps]))
    count = min(whole_number(asked, "--tokens", 1), context)
    if uncrossed := [each for each in windows if each >= count]:
        log.info(
            "note: %d tokens do not cross the window of %d; a larger --tokens would", count, max(uncrossed)
        )
    return count


def _reference_logits(
    reference: Any, ids: list[int], layer_dtypes: dict[int, str] | None = None
) -> np.ndarray:
    class RoundingCache(transformers.DynamicCache):
        def update(self, keys: Any, values: Any, layer: int, *rest: Any, **more: Any) -> Any:
            rounded = (as_cached(each, (layer_dtypes or {}).get(layer, "f32")) for each in (keys, values))
            return super().update(*rounded, layer, *rest, **more)

    cache = (
        {"use_cache": False} if layer_dtypes is None else {"cache": RoundingCache(config=reference.config)}
    )
    with torch.no_grad(), refusing("transformers cannot run the model"):
        return np.asarray(reference(torch.tensor([ids]), **cache).logits[0].numpy())


def _image_phase(model: Model, reference: Any, ids: list[int]) -> dict[str, Comparison]:
    """The text after one tile of noise."""
    settings = model.images.settings
    text = [token for token in ids if token != settings.image_token][:DECODED_TOKENS]
    prompt = [settings.image_token] * settings.tokens_per_tile + text
    if len(prompt) > model.context:
        log.warning("the context is too short for an image, so the vision tower is not checked")
        return {}
    tiles = np.random.default_rng(0).uniform(-1, 1, (1, *settings.tile_shape)).astype(np.float32)
    with model.new_sequence() as sequence:
        logits = sequence.extend(model.images.embed(prompt, tiles), all_logits=True)
    pixels = as_pixel_values(reference.config, torch.from_numpy(tiles))
    with torch.no_grad(), refusing("transformers cannot run the model"):
        expected = reference(input_ids=torch.tensor([prompt]), pixel_values=pixels, use_cache=False).logits[0]
    return {"after an image": compare(logits[-len(text) :], expected[-len(text) :].numpy())}


def _find_checkpoint(
    manifest: Manifest, model: str | None, adapter: str | None, is_trusted: bool
) -> Checkpoint:
    source, ran_own_code = manifest.source, manifest.options.get("trust_remote_code") is True
    if ran_own_code and not is_trusted:  # a manifest cannot give that consent
        raise KVPassError("the reference is the model's own code, which only --trust-remote-code runs")
    try:
        where = (model, None) if model else (source.model, source.revision or None)
        checkpoint = find_checkpoint(*where, ran_own_code, adapter or manifest.options.get("adapter"))
    except KVPassError as error:
        raise KVPassError(f"{error}; --model says where the artifact's checkpoint is") from error
    if checkpoint.identity(Digests(source.digests)) != source.identity:
        log.info("note: the files of %s are not those that were exported", checkpoint.name)
    return checkpoint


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

    def __init__(
        self,
        folder: Path,
        model: str | None,
        adapter: str | None,
        tokens: int | None,
        trust_remote_code: bool,
        context: int | None = None,
    ) -> None:
        self._folder, self._manifest = folder, (manifest := read_manifest(folder))
        self._kv_dtype, count = manifest.kv_dtype, _token_count(manifest, tokens, context)
        checkpoint = _find_checkpoint(manifest, model, adapter, trust_remote_code)
        self._reference = load_model(checkpoint, torch.float32)
        if checkpoint.adapter:
            self._reference = merge_adapter(self._reference, checkpoint.adapter)
        self._generation = generation_config_of(checkpoint, self._reference)
        self._text = text = load_text_format(checkpoint, self._reference.config)
        warn(text.warnings)
        encode_text = text.encode if text.tokenizer else None
        self._ids = sample_ids(VERIFICATION, encode_text, manifest.interface.vocab_size, count)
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
            checks, loss = self._check_text(loaded, phases), None
            if self._original is not None:
                with loaded.new_sequence() as sequence, suppress(NotFiniteError):
                    loss = compare(sequence.extend(self._ids, all_logits=True), self._original)
        verdict = judge(phases, self._manifest)
        if not verdict.logits_match and self._kv_dtype != "f32":
            verdict = replace(verdict, advice=self._advice(phases))
        elif not verdict.logits_match and rounded_types(self._manifest):
            verdict = replace(verdict, advice=_ROUNDED_ACTIVATIONS)
        elif not verdict.logits_match:
            verdict = judge(phases, self._manifest, self._logit_bound())
        if not verdict.logits_match and self._manifest.changes:
            verdict = replace(verdict, advice="\n".join(filter(None, [_CHANGED, verdict.advice])))
        return replace(verdict, checks=checks, loss=loss)

    def _check_text(self, loaded: Model, phases: dict[str, Comparison]) -> dict[str, Check]:
        checks = {"greedy tokens": check_greedy_tokens(loaded, self._ids)}
        if self._reference.can_generate():
            tolerance = _ALLOWANCE * max(each.largest_error for each in phases.values())
            checks["greedy answer"] = check_greedy_answer(
                loaded, self._reference, self._generation, self._ids, tolerance
            )
        ends = end_tokens_of(self._generation, self._text.tokenizer)
        checks["end tokens"] = check_end_tokens(self._manifest.text.end_tokens, ends)
        if self._text.tokenizer is not None:
            checks["prompt ids"] = check_prompt_ids(loaded.tokenizer, self._text)
        return checks

    def _logit_bound(self) -> float:
        own_error = np.abs(_reference_logits(self._reference.double(), self._ids) - self._expected).max()
        return max(LOGIT_BOUND, _ALLOWANCE * float(own_error))

    def _advice(self, phases: dict[str, Comparison]) -> str:
        # transformers numbers all layers, and the manifest those with a cache.
        numbers = sorted(each for shape in self._manifest.plan["layer_shapes"] for each in shape["layers"])
        kv_dtype, layer_dtypes = (
            self._kv_dtype,
            {numbers[each.layer]: each.dtype for each in self._manifest.caches},
        )
        rounded = _reference_logits(self._reference, self._ids, layer_dtypes)
        own = max(
            compare(rounded[-each.tokens :], self._expected[-each.tokens :]).mean_kl
            for each in phases.values()
        )
        return f"rounding transformers' own keys and values to {kv_dtype} gives a mean KL of {own:.1e}, " + (
            f"so a cache in {kv_dtype} is too narrow for this model: export it with --kv-dtype f32"
            if np.isnan(own) or np.max([each.mean_kl for each in phases.values()]) <= _ALLOWANCE * own
            else "so the cache's type does not explain the mismatch"
            + (f"; {_ROUNDED_ACTIVATIONS}" if rounded_types(self._manifest) else "")
        )
