"""The bits that each quantised weight takes with its scales, by a checkpoint's config and by `--weights`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvpass.errors import KVPassError
from kvpass.quantisation.config import (
    AT_EXPORT,
    QuantisationConfig,
    quantization_config_of,
    read_quantisation,
)
from kvpass.quantisation.projections import class_names, text_projections


def _stated_bits(stated: Any) -> float | None:
    """A scheme that cannot be exported can still be planned, from what such configs commonly say."""
    if not isinstance(stated, dict):
        return None
    bits = stated.get("bits")
    if stated.get("load_in_4bit"):
        bits = 4
    elif stated.get("load_in_8bit") or "fp8" in str(stated.get("quant_method")):
        bits = 8
    if not isinstance(bits, int | float) or not 1 <= bits <= 32:
        return None
    group = stated.get("group_size")
    # Each group has a 16-bit scale and a zero point.
    return bits + (16 + bits) / group if isinstance(group, int) and group > 0 else bits


def checkpoint_quantisation(values: Mapping[str, Any]) -> QuantisationConfig | float | None:
    """The schemes, or else the bits of every projection: 0 if it is not quantised, and None if unknown."""
    with suppress(KVPassError):
        return read_quantisation(values) or 0
    return _stated_bits(quantization_config_of(values))


def quantised_bits(model: Any, checkpoint: QuantisationConfig | float, weight_type: str) -> dict[int, float]:
    """By the `id` of each parameter that is quantised."""
    tables = [each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each]
    of_tables, projections = {id(each.weight) for each in tables}, list(text_projections(model))
    inner = [
        id(each.weight) for each in projections if not each.is_router and id(each.weight) not in of_tables
    ]
    bits: dict[int, float] = {}
    if weight_type in AT_EXPORT:
        bits = dict.fromkeys(inner, AT_EXPORT[weight_type].bits_per_weight)
        bits |= dict.fromkeys(of_tables, AT_EXPORT["int8"].bits_per_weight)
    if not isinstance(checkpoint, QuantisationConfig):
        return bits | (dict.fromkeys(inner, checkpoint) if checkpoint else {})
    # A tied output head is saved as the embedding, so the embedding's scheme is the one that counts.
    schemes = {id(each.weight): checkpoint.scheme_for(each.name, ["Linear"]) for each in projections}
    for name, module in model.named_modules():
        if "Embedding" in (classes := class_names(module)):
            schemes[id(module.weight)] = checkpoint.scheme_for(name, classes)
    return bits | {key: scheme.bits_per_weight for key, scheme in schemes.items() if scheme}
