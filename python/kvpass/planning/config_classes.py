"""What the installed transformers knows of a model type. It is slow to import, so that waits for a call."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def config_class(model_type: object) -> Any:
    """The config class that ships with transformers, or None. A checkpoint's own code is never loaded."""
    if not isinstance(model_type, str):
        return None
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else None  # noqa: SIM401 (its get is not lazy)


def declared_types(cls: Any) -> dict[str, str]:
    """Each key that the class declares, aliases included, with its annotation as text."""
    if not dataclasses.is_dataclass(cls):
        return {}
    types = {field.name: str(field.type) for field in dataclasses.fields(cls)}
    aliases = getattr(cls, "attribute_map", {})
    return types | {alias: types[key] for alias, key in aliases.items() if key in types}


def has_layer_types(cls: Any) -> bool:
    return hasattr(cls, "layer_types") or "layer_types" in cls.attribute_map


def build_config(cls: Any, values: Mapping[str, Any]) -> Any:
    values = copy.deepcopy(dict(values))  # config classes change their arguments
    values.pop("num_labels", None)  # only classifiers need it, and the class builds a table of that length
    with quietly():
        return cls(**values)


@contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' advice on token ids, RoPE and kernels, none of which matters to a plan."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


def generates_text(cls: Any) -> bool:
    """Whether a model that generates text is built on this config, alone or as its text part."""
    from transformers.models.auto import modeling_auto as auto

    generating = {
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        *auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    }
    whole, is_text_part, _ = cls.model_type.partition("_text")
    return cls.model_type in generating or (bool(is_text_part) and whole in generating)


def has_language_model(model_type: object) -> bool:
    """Whether transformers can build a model of this type that takes token ids and gives logits."""
    from transformers.models.auto import modeling_auto as auto

    cls = config_class(model_type)
    return cls is not None and (
        cls in auto.MODEL_FOR_CAUSAL_LM_MAPPING or cls in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )


def fills_masks(cls: Any) -> bool:
    from transformers.models.auto import modeling_auto as auto

    return cls.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def has_model_class(name: str) -> bool:
    import transformers

    return name in transformers.__all__
