"""Checks transformers' loading report, as it only warns of missing and unexpected tensors."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from kvpass.errors import KVPassError

log = logging.getLogger(__name__)

# Layers that draft further tokens. They follow the model's own, and transformers does not build them.
_DRAFT_LAYER_COUNTS = re.compile("nextn|mtp.*(layers|modules|depth)")


def _kind_of(key: str) -> str:
    """The key without its layer number, and without `.weight` or `.bias`."""
    return re.sub(r"\.\d+(?=\.)|\.(weight|bias)$", "", key)


def _unexplained(keys: list[str], model: Any, config: Mapping[str, Any]) -> list[str]:
    """Leaves out the tensors that the config declares, and that transformers' model has no use for."""
    values = {**config, **(text if isinstance(text := config.get("text_config"), dict) else {})}
    layers = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 0)
    drafts = max(
        (n for key, n in values.items() if _DRAFT_LAYER_COUNTS.search(key) and type(n) is int), default=0
    )
    has_biases = any(value is True for key, value in values.items() if "bias" in key)
    parts = {part for key in model.state_dict() for part in key.split(".")}

    def is_declared(key: str) -> bool:
        layer = re.search(r"\.(\d+)\.", key)
        path = [part for part in key.split(".")[:-1][:2] if not part.isdigit()]
        is_other_module = not parts.issuperset(path)  # such as a tower for images
        is_draft_layer = layer is not None and layers <= int(layer[1]) < layers + drafts
        is_bias = has_biases and key.endswith(".bias") and key.removesuffix("bias") + "weight" not in keys
        return is_draft_layer or is_bias or is_other_module

    return [key for key in keys if not is_declared(key)]


def check_loaded(model: Any, report: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise KVPassError(
            f"the checkpoint lacks {missing[0]}" + (f" and {len(missing) - 1} more" if missing[1:] else "")
        )
    if mismatched := sorted(report["mismatched_keys"]):
        key, saved, expected = mismatched[0]
        raise KVPassError(
            f"{key} is {list(saved)} in the checkpoint, but the config makes it {list(expected)}"
        )
    # With too few layers or no biases in the config, the rest would be left out, and the model would run.
    used, unused = {_kind_of(key) for key in model.state_dict()}, sorted(report["unexpected_keys"])
    unexplained = _unexplained(unused, model, config)
    if needed := [key for key in unexplained if _kind_of(key) in used]:
        raise KVPassError(f"the config has no use for {needed[0]}, so it does not describe this checkpoint")
    if scales := [key for key in unexplained if re.search(r"(scale|zero)[^.]*$", key)]:
        raise KVPassError(
            f"{scales[0]} belongs to a way of quantising that is not supported, or not in the config"
        )
    if adapters := [key for key in unused if re.search(r"\.lora_(embedding_)?[AB]\b", key)]:
        raise KVPassError(f"{adapters[0]} is an adapter's, among the model's weights; save the model merged")
    if unused:
        log.warning(
            "the model does not use %d of the checkpoint's tensors, such as %s", len(unused), unused[0]
        )
