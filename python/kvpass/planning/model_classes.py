"""What only transformers' model classes can tell, as a config object keeps every key that it is given.

Modules are built on the meta device, which has no storage. torch is slow to import, so that waits for a call.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import count, product
from typing import Any

from kvpass.planning.config_classes import has_layer_types, quietly

_MAX_MODULES = 50_000  # building more would take longer than a plan is worth
# Their layer types only tell attention from recurrence, and say nothing of the window.
_WINDOW_IGNORES_LAYER_TYPES = ("minimax",)


@contextmanager
def _on_meta() -> Iterator[None]:
    import torch

    built = count()

    def stop_when_too_large(*_: Any) -> None:
        if next(built) > _MAX_MODULES:
            raise OverflowError(f"more than {_MAX_MODULES} modules")

    hook = torch.nn.modules.module.register_module_module_registration_hook(stop_when_too_large)
    with hook, quietly(), torch.device("meta"):
        yield


def build_on_meta(config: Any) -> Any:
    import transformers

    # The mappings hold only transformers' own classes, so a checkpoint's auto_map has no effect.
    mappings = (transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    model_class = next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)
    if model_class is None:
        raise LookupError(f"no model class takes a {type(config).__name__}")
    with _on_meta():
        # Eager, because a config may name a kernel that transformers would fetch and load.
        return model_class._from_config(
            copy.deepcopy(config), attn_implementation="eager", experts_implementation="eager"
        )


def _model_classes(cls: Any) -> list[Any]:
    """The classes in transformers' modeling file for this config class."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    try:
        with quietly():
            if cls in MODEL_FOR_CAUSAL_LM_MAPPING:  # which may borrow another type's model
                code = import_module(MODEL_FOR_CAUSAL_LM_MAPPING[cls].__module__)
            else:
                code = import_module(cls.__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return []
    return [
        each for each in vars(code).values() if inspect.isclass(each) and each.__module__ == code.__name__
    ]


def windows_every_layer(cls: Any) -> bool:
    """Whether the model masks all layers with its window. Others go by layer type, or never apply it."""
    if has_layer_types(cls) and cls.model_type not in _WINDOW_IGNORES_LAYER_TYPES:
        return False
    return any(
        "create_sliding_window_causal_mask" in inspect.getclosurevars(inspect.unwrap(each.forward)).globals
        for each in _model_classes(cls)
        if getattr(each, "config_class", None) is cls
    )


class _RecordingConfig:
    def __init__(self, config: Any, keys: set[str]) -> None:
        self._config, self._keys = config, keys

    def __getattr__(self, key: str) -> Any:
        self._keys.add(key)
        return getattr(self._config, key)


def keys_read_by_attention(config: Any) -> set[str]:
    """Builds the model's attention for a layer of each type, and records what it asks of the config."""
    keys: set[str] = set()
    recording = _RecordingConfig(copy.deepcopy(config), keys)
    classes = [each for each in _model_classes(type(config)) if each.__name__.endswith("Attention")]
    types = listed if isinstance(listed := getattr(config, "layer_types", None), list) else []
    for attention, layer in product(classes, {0, *map(types.index, types)}):
        # A vision tower's fails on a text config. What any has read until it fails still counts.
        with suppress(Exception), _on_meta():
            attention(*(recording, layer)[: len(inspect.signature(attention).parameters)])
    return keys
