"""The settings of generation_config.json that change which tokens transformers' greedy search gives."""

from collections.abc import Mapping
from typing import Any

# Each with the value, besides null, at which it does nothing.
IMPLEMENTED: dict[str, Any] = {
    "sequence_bias": [],
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
}
NOT_IMPLEMENTED: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "token_healing": False,
    "watermarking_config": None,
}
SETTINGS = IMPLEMENTED | NOT_IMPLEMENTED


def in_effect(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name, off in SETTINGS.items() if values.get(name) not in (None, off)}


def sampling_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's default sampling settings. Empty if it is greedy, or has none."""
    if values.get("do_sample") is False:
        return {}
    names = ("temperature", "top_k", "top_p", "min_p")
    given = {name: values[name] for name in names if values.get(name) is not None}
    return {"temperature": 1.0} | given if given or values.get("do_sample") else {}


def refusal_of(settings: Mapping[str, Any]) -> str | None:
    if not (names := [name for name in in_effect(settings) if name in NOT_IMPLEMENTED]):
        return None
    without = ", ".join(f'"{name}": null' for name in names)
    return (
        f"the generation config sets {' and '.join(names)}, which kvpass does not implement; "
        f"--generation-config '{{{without}}}' generates without, and kvpass.hf with transformers' own code"
    )
