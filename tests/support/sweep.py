"""Builds a tiny model of any type in transformers, and holds its export against it."""

import re
from functools import partial

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

import kvpass
from kvpass.frontend.text_part import without_unbuildable_towers
from kvpass.ir.diagnostics import WAY_OUT
from support.matching import TINY_BOUND
from support.odd_configs import WITH_SMALL_SCALES
from support.shrinking import ORDINARY_IDS, tiny_config
from support.sweep_table import ENCODER, ENCODER_DECODER, LIMITED, MATCHES, NOT_BUILT, REFUSED
from support.tiny_models import logits_in_phases, randomise

MODEL_TYPES = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
)
IDS = np.random.default_rng(0).choice(ORDINARY_IDS, 42).tolist()
# BERT and its kin, which have a causal head too. BART also fills masks, but has a real decoder.
_ENCODERS = {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation"} - {
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
}
_LARGEST_LOGIT = 12
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}


def build(config):
    torch.manual_seed(0)
    # Published checkpoints have their towers, also where there is a class for the text alone.
    has_towers = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
    with without_unbuildable_towers(config):
        return auto.from_config(config, **_EAGER).eval()


def module_kinds(config):
    """Of the text model."""
    with torch.device("meta"), no_init_weights():
        return {type(each).__name__ for each in build(config).get_decoder().modules()}


def _text_logits(model):
    """Of the whole model; or, if that insists on an image, of the language model in it."""
    inner = [each for each in model.children() if isinstance(each, transformers.GenerationMixin)]
    try:
        with torch.no_grad():
            return model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0].numpy()
    except (TypeError, ValueError, AttributeError):
        if inner:
            return _text_logits(inner[0])
    return None


def _reason(error, model_type):
    """Short, and alike for the types that stop at the same thing."""
    text = re.sub(r" \(at [^)]*\)", "", str(error).splitlines()[0].replace(f"; {WAY_OUT}", ""))
    text = re.sub(rf"^{re.escape(model_type)}\w* ", "it ", text)
    text = re.sub(r"the model's code takes another path .*", "its code branches on the length", text)
    text = re.sub(
        r"^(cannot trace the model|found no attention|cannot show .* causal): (?!kvpass).*", r"\1", text
    )
    return re.split(r", so |, whose |, which |, of which |; ", text)[0].replace("|", "/")[:110]


def _randomise(model, model_type):
    """The bound is for logits of ordinary size, and f32 itself misses it where a model is chaotic."""
    fresh = {name: each.detach().clone() for name, each in model.named_parameters() if each.dim() == 1}
    randomise(model, 0)
    with torch.no_grad():
        for name, each in model.named_parameters():
            if model_type in WITH_SMALL_SCALES and name in fresh:
                each *= fresh[name].abs().mean()
        logits = _text_logits(model)
        if logits is not None and (largest := np.abs(logits[logits > -1e30]).max()) > _LARGEST_LOGIT:
            model.get_output_embeddings().weight *= _LARGEST_LOGIT / largest


def _is_reloaded(model, folder):
    return not type(model).from_pretrained(folder / "model", output_loading_info=True)[1]["missing_keys"]


def _export(folder):
    """The artifact, and whether it took the shorter context that a refusal asked for."""
    export = partial(kvpass.export_model, folder / "model", folder / "artifact", kv_dtype="f32")
    try:
        return export(context=64), False
    except kvpass.KVPassError as error:
        if not (asked := re.search(r"use --context (\d+)", str(error))) or int(asked[1]) < len(IDS):
            raise
        return export(context=int(asked[1])), True


def outcome_of(model_type, folder):
    """Fails if the export is wrong, or ends in anything but a refusal."""
    config = None
    try:
        model = build(config := tiny_config(model_type))
    except Exception as error:  # transformers' own code raises whatever it likes
        print(repr(error))
        if config is not None and config.is_encoder_decoder:
            return ENCODER_DECODER
        is_missing = isinstance(error, ModuleNotFoundError)
        return f"{NOT_BUILT}: " + (
            f"it needs {error.name}" if is_missing else "transformers builds no model of it"
        )
    _randomise(model, model_type)
    model.save_pretrained(folder / "model")
    expected, prefix = _text_logits(model), f"{ENCODER}: " * (model_type in _ENCODERS)
    try:
        artifact, is_limited = _export(folder)
    except kvpass.KVPassError as error:
        print(error)
        if model.config.is_encoder_decoder:
            return ENCODER_DECODER
        if "lacks lm_head" in str(error) and not _is_reloaded(model, folder):
            return f"{NOT_BUILT}: transformers cannot load what it saves"
        if expected is None:
            return f"{NOT_BUILT}: it takes no text alone"
        return f"{prefix}{REFUSED}: {_reason(error, model_type)}"
    assert expected is not None and np.isfinite(expected).all() and expected[expected > -1e30].std() > 0.01
    with kvpass.load(artifact) as loaded:
        np.testing.assert_allclose(logits_in_phases(loaded, IDS), expected, rtol=0, atol=TINY_BOUND)
    return prefix + (LIMITED if is_limited else MATCHES)
