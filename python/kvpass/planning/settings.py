"""Looks values up in a text model's config, and remembers where each came from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kvpass.errors import KVPassError
from kvpass.planning.aliases import SIZE_LIMITS
from kvpass.planning.model_classes import keys_read_by_attention

_HEAD_SHARING_FLAGS = ("multi_query", "attention_head_type")


@dataclass(frozen=True)
class Setting:
    value: Any
    source: str  # a key of the file, or the default or rule that stood in for one
    derived: bool = False  # worked out by a config class from other keys

    def count(self, limit: int, *, least: int = 1) -> int:
        if type(self.value) is not int or not least <= self.value <= limit:
            raise self.refusal(f"a whole number from {least} to {limit}")
        return self.value

    def entries(self, length: int | None = None) -> list["Setting"]:
        """The items of a list; `length` is the number of layers, if it must have one item for each."""
        if not isinstance(self.value, list | tuple):
            raise self.refusal("a list")
        if length is not None and len(self.value) != length:
            raise KVPassError(f"{self.source} has {len(self.value)} entries for {length} layers")
        return [Setting(item, self.source) for item in self.value]

    def at_layer(self, index: int, layers: int) -> "Setting":
        return self.entries(layers)[index] if isinstance(self.value, list | tuple) else self

    def refusal(self, expected: str) -> KVPassError:
        return KVPassError(f"{self.source} must be {expected}, not {json.dumps(self.value, default=str):.60}")


@dataclass(frozen=True)
class Settings:
    """A text model's config: the file's keys, seen through transformers' config object where there is one."""

    stated: Mapping[str, Any]
    prefix: str = ""  # the path to `stated` in the file, such as "text_config."
    config: Any = None
    has_own_code: bool = False
    # Shared with the views of single layers; a set that keeps its order.
    consulted: dict[str, None] = field(default_factory=dict)

    def find(self, *keys: str) -> Setting | None:
        """The first of these aliases that has a value. Null counts as absent."""
        self.consulted.update(dict.fromkeys(keys))
        if self.config is None:
            return next(filter(None, map(self.in_file, keys)), None)
        found = next(filter(None, map(self._in_config, keys)), None)
        if self.has_own_code and (found is None or found.source.removeprefix(self.prefix) not in self.stated):
            # The checkpoint was written for other code, so its own alias beats the class's default.
            sizes = [key for key in keys if key in SIZE_LIMITS or key in _HEAD_SHARING_FLAGS]
            return next(iter(self.ignored(*sizes)), found)
        return found

    def value(self, *keys: str) -> Any:
        found = self.find(*keys)
        return found.value if found else None

    def in_file(self, key: str) -> Setting | None:
        value: Any = self.stated
        for step in key.split("."):
            value = value.get(step) if isinstance(value, Mapping) else None
        return None if value is None else Setting(value, self.prefix + key)

    def ignored(self, *keys: str) -> list[Setting]:
        """Those of these keys that the file states and that transformers' code for the model never reads."""
        if self.config is None:
            return []
        return [found for key in keys if (found := self.in_file(key)) and not self._takes_effect(key)]

    def of_layer(self, index: int) -> "Settings":
        if self.config is None:
            overrides = self.value("per_layer_config")
            if not isinstance(overrides, Mapping):
                return self
            own: Any = next((v for k, v in overrides.items() if k.isdecimal() and int(k) == index), {})
            return replace(self, stated={**self.stated, **own}) if isinstance(own, Mapping) else self
        if not self.config.is_heterogeneous:
            return self
        return replace(self, config=self.config.per_layer_config[index])

    def _takes_effect(self, key: str) -> bool:
        cls, key = type(self.config), key.partition(".")[0]
        return (
            key in cls.__dataclass_fields__
            or key in cls.attribute_map
            or hasattr(cls, key)
            or not hasattr(self.config, key)  # the class took it in, under another name
            or key in self._read_by_attention
        )

    @cached_property
    def _read_by_attention(self) -> set[str]:
        return keys_read_by_attention(self.config)

    def _in_config(self, key: str) -> Setting | None:
        cls = type(self.config)
        if "." in key:
            return self.in_file(key) if self._takes_effect(key) else None
        if key in (self.config.per_layer_attributes or ()):
            return None  # only a layer's own view has it
        try:
            value = getattr(self.config, key, None)
        except Exception as error:  # some keys are properties, which check the config only when read
            raise KVPassError(f"{cls.__name__} cannot work out {key} from this config: {error}") from error
        if value is None or (key in self.stated and not self._takes_effect(key)):
            return None
        name = cls.attribute_map.get(key, key)
        for alias in (name, *(alias for alias, target in cls.attribute_map.items() if target == name)):
            if self.stated.get(alias) == value:
                return Setting(value, self.prefix + alias)
        derived = getattr(cls, name, None) != value
        origin = "derived by" if derived else "default of"
        return Setting(value, f"{name} ({origin} {cls.__name__})", derived)
