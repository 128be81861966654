"""Finds the text decoder in a config, and refuses models that have none with attention."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvpass.errors import KVPassError
from kvpass.planning import aliases, config_classes
from kvpass.planning.settings import Settings

# These have head counts, widths and layers like any decoder's; only their names give them away.
_ENCODER_NAME = re.compile(r"bert|MaskedLM|Encoder(Model)?\b", re.IGNORECASE)
_RECURRENT_NAME = re.compile(r"rwkv|mamba|retnet|hyena|lstm|hgrn|delta_?net|\bgla\b", re.IGNORECASE)
_ATTENTION_LAYER_KEY = re.compile(r"attn_layer|layer_types|block_type|hybrid_override")

# Listed among transformers' causal models, but with no cache of one K and V per token.
_OTHER_CACHES = {
    "blt": "attends over byte patches whose number depends on the text",
    "reformer": "caches hidden states and hash buckets, not keys and values",
    "xlnet": "is a permutation model that caches hidden states, not keys and values",
}


@dataclass(frozen=True)
class TextModel:
    settings: Settings
    whole_config: Any = None  # transformers' config object from which the model can be built
    assumptions: tuple[str, ...] = ()


def find_text_model(values: Mapping[str, Any], prefix: str = "") -> TextModel:
    innermost = _innermost(values, prefix)
    # Before any config class sees them: it would divide by them, or build lists of their length.
    _check_sizes(Settings(values, prefix))
    _check_sizes(innermost)
    model_type = values.get("model_type")
    if values.get("is_encoder_decoder") is True:
        raise _encoder_decoder(model_type)
    cls = config_classes.config_class(model_type)
    if cls is None:
        reason = f"transformers does not know the model type {model_type!r:.60}"
        return _read_without_class(values, prefix, reason if model_type else "the config has no model_type")
    if values.get("use_mla") is False and hasattr(cls, "kv_lora_rank"):
        return _read_without_class(values, prefix, f"{cls.__name__} does not know use_mla")
    if model_type in _OTHER_CACHES:
        raise KVPassError(f"{model_type} {_OTHER_CACHES[model_type]}")
    if not config_classes.generates_text(cls) and not cls.sub_configs.keys() & aliases.TEXT_MODEL:
        raise _encoder_decoder(model_type) if cls.is_encoder_decoder else _no_decoder(model_type)

    try:
        whole = config_classes.build_config(cls, values)
        text = whole.get_text_config(decoder=True)
    except Exception as error:  # config classes raise whatever their arithmetic does
        reason = f"{cls.__name__} rejects this config ({' '.join(str(error).split()):.240})"
        if innermost.stated is values and _needs_class(cls, values):
            raise KVPassError(reason) from error
        return _read_without_class(values, prefix, reason)

    _check_is_decoder(whole, text)
    settings = replace(innermost, config=text, has_own_code=_has_own_code(values))
    if text is not whole and innermost.stated is values and _contradicts_file(settings):
        return _read_without_class(values, prefix, f"{cls.__name__} expects a nested text model")
    return TextModel(settings, whole)


def _nested_key(values: Mapping[str, Any]) -> str | None:
    return next(
        (key for key in aliases.TEXT_MODEL if values.get(key) and isinstance(values[key], dict)), None
    )


def _innermost(values: Mapping[str, Any], prefix: str) -> Settings:
    key = _nested_key(values)
    return _innermost(values[key], f"{prefix}{key}.") if key else Settings(values, prefix)


def _check_sizes(settings: Settings) -> None:
    for key, limit in aliases.SIZE_LIMITS.items():
        if found := settings.in_file(key):
            for entry in found.entries() if isinstance(found.value, list) else [found]:
                entry.count(limit)


def _read_without_class(values: Mapping[str, Any], prefix: str, reason: str) -> TextModel:
    if key := _nested_key(values):
        inner = find_text_model(values[key], f"{prefix}{key}.")
        return replace(
            inner, assumptions=(f"{reason}: assumed that {key} is its decoder", *inner.assumptions)
        )
    model_type = values.get("model_type") or "this model"
    names = " ".join([str(model_type), *_architectures(values)])
    says_causal = "CausalLM" in names or values.get("is_decoder") is True
    if (_ENCODER_NAME.search(names) and not says_causal) or values.get("is_causal") is False:
        raise _encoder(model_type)
    if _RECURRENT_NAME.search(names) and not _lists_layers(values):
        raise _no_attention(model_type)
    assumption = f"{reason}: assumed a causal decoder whose keys have their usual meanings"
    return TextModel(Settings(values, prefix), assumptions=(assumption,))


def _lists_layers(values: Mapping[str, Any]) -> bool:
    return any(value for key, value in values.items() if _ATTENTION_LAYER_KEY.search(key))


def _needs_class(cls: Any, values: Mapping[str, Any]) -> bool:
    """Whether the file leaves to the class something that the usual fallbacks would get wrong."""
    if config_classes.has_layer_types(cls) and not _lists_layers(values):
        return True
    keys = ("num_key_value_heads", "head_dim", "multi_query", "kv_lora_rank")
    return any(key not in values and isinstance(getattr(cls, key, None), int) for key in keys)


def _contradicts_file(settings: Settings) -> bool:
    """The first LLaVA releases share a model type with transformers' own, and state their decoder flat."""
    keys = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size")
    return any((stated := settings.in_file(key)) and stated.value != settings.value(key) for key in keys)


def _architectures(values: Mapping[str, Any]) -> list[str]:
    names = values.get("architectures")
    return [str(name) for name in names] if isinstance(names, list) else []


def _has_own_code(values: Mapping[str, Any]) -> bool:
    return bool(values.get("auto_map")) or not all(
        map(config_classes.has_model_class, _architectures(values))
    )


def _check_is_decoder(whole: Any, text: Any) -> None:
    cls = type(text)
    if whole.is_encoder_decoder or text.is_encoder_decoder:
        raise _encoder_decoder(whole.model_type)
    if not (config_classes.generates_text(type(whole)) or config_classes.generates_text(cls)):
        raise _no_decoder(whole.model_type)
    if _RECURRENT_NAME.search(cls.model_type) and "num_key_value_heads" not in config_classes.declared_types(
        cls
    ):
        raise _no_attention(cls.model_type)
    # BERT and its kin have a causal head too, which is causal only with this flag.
    needs_flag = config_classes.fills_masks(cls) or cls.model_type == "bert-generation"
    if needs_flag and not (getattr(text, "is_decoder", False) or getattr(text, "causal", False)):
        raise _encoder(cls.model_type)
    # Within a vision-language model, the same key only opens the prompt to itself.
    both_ways = text is whole and getattr(text, "use_bidirectional_attention", None) is True
    if both_ways or getattr(text, "is_causal", True) is False:
        raise _encoder(cls.model_type)


def _encoder(name: object) -> KVPassError:
    return KVPassError(f"{name} is an encoder: its attention looks both ways, so it keeps no KV cache")


def _encoder_decoder(name: object) -> KVPassError:
    return KVPassError(
        f"{name or 'this model'} is an encoder-decoder: its cache depends on the encoder's input, "
        "and kvpass handles decoder-only models"
    )


def _no_decoder(name: object) -> KVPassError:
    return KVPassError(
        f"{name} is an encoder or another model that generates no text, so it keeps no KV cache"
    )


def _no_attention(name: object) -> KVPassError:
    return KVPassError(f"{name} has no attention: it carries a recurrent state, and keeps no KV cache")
