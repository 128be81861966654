"""Finds what a checkpoint's key is loaded into. transformers may rename it, or fuse it with others."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class SavedNames:
    def __init__(self, skeleton: Any) -> None:
        self._skeleton, self._state = skeleton, skeleton.state_dict()
        conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]

    def parameter(self, key: str) -> str | None:
        """Its key in the model; None if the model has no use for it."""
        prefix = self._skeleton.base_model_prefix
        renamed, _ = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
        return next((each for each in (renamed, key) if each in self._state), None)

    def module(self, key: str) -> Any:
        """The model's module that has this parameter, or None."""
        found = self.parameter(key)
        return found and self._skeleton.get_submodule(found.rpartition(".")[0])
