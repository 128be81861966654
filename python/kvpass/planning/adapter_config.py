"""A peft adapter's config: which model it is for, and whether merging it gives the same model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvpass.errors import KVPassError
from kvpass.hub import is_hub_id

ADAPTER_CONFIG = "adapter_config.json"
NO_ADAPTER = "none"

_NOT_MERGEABLE = {
    "alora_invocation_tokens": "acts only after certain tokens",
    "arrow_config": "chooses among adapters for each token",
    "layer_replication": "adds layers",
    "loftq_config": "was trained on quantised weights of its own",
    "use_qalora": "pools its inputs",
}


def base_of(values: Mapping[str, Any], name: object) -> tuple[str, str | None]:
    """The base model, and its revision."""
    base = values.get("base_model_name_or_path")
    is_local = isinstance(base, str) and base != "" and "\0" not in base and Path(base).is_dir()
    if not is_local and not is_hub_id(base):
        raise KVPassError(
            f"{name} is an adapter, and its base model {base!r:.100} is not here; "
            f"give the base model, and --adapter {name}"
        )
    return str(base), None if is_local else values.get("revision")


def check_mergeable(values: Mapping[str, Any], name: object) -> None:
    if (kind := values.get("peft_type")) != "LORA":
        raise KVPassError(f"{name} is an adapter of type {kind!r:.40}, and kvpass merges only LORA")
    if (task := values.get("task_type")) not in (None, "CAUSAL_LM"):
        raise KVPassError(f"{name} is an adapter for {task!r:.40}, not for CAUSAL_LM")
    for key, reason in _NOT_MERGEABLE.items():
        if values.get(key):
            raise KVPassError(f"{name} has {key}: it {reason}, so it cannot be merged into the weights")


def ambiguous_adapter(name: object) -> KVPassError:
    return KVPassError(
        f"{name} holds an adapter beside the model's weights, which may or may not include it already; "
        f"give --adapter {name} to merge it, or --adapter {NO_ADAPTER} to leave it out"
    )
