"""What a config alone rules out for an export. A plan is made all the same."""

from collections.abc import Mapping
from typing import Any

from kvpass.errors import KVPassError
from kvpass.planning import config_classes
from kvpass.planning.topology import Topology
from kvpass.quantisation.config import read_quantisation


def has_own_code(config: Mapping[str, Any]) -> bool:
    classes = config.get("auto_map")
    return isinstance(classes, dict) and "AutoModelForCausalLM" in classes


def check_has_code(config: Mapping[str, Any], is_trusted: bool) -> None:
    model_type = config.get("model_type")
    if (is_trusted and has_own_code(config)) or config_classes.has_language_model(model_type):
        return
    what = "causal language model" if config_classes.config_class(model_type) else "model"
    way_out = "; it has code of its own, which --trust-remote-code would run" if has_own_code(config) else ""
    raise KVPassError(f"transformers has no {what} of type {model_type!r:.60}{way_out}")


def _has_rounded_alibi(config: Any, context: int) -> bool:
    """Falcon multiplies slopes and positions in bf16. That is exact only for powers of two, up to 256."""
    is_alibi_falcon = getattr(config, "model_type", None) == "falcon" and config.alibi
    return bool(is_alibi_falcon) and (config.num_attention_heads > 8 or context - 1 > 256)


def check_exportable(
    config: Mapping[str, Any], topology: Topology, context: int, *, is_trusted: bool, has_adapter: bool
) -> None:
    name = topology.model_type or "the model"
    if _has_rounded_alibi(topology.config, context) and not (is_trusted and has_own_code(config)):
        raise KVPassError(f"{name} rounds its ALiBi bias to bf16, so it is not in proportion to the distance")
    if read_quantisation(config) and has_adapter:
        raise KVPassError(
            "an adapter cannot be merged exactly into quantised weights; "
            "give the original model with --adapter, and --weights int4 or int8"
        )
    check_has_code(config, is_trusted)
