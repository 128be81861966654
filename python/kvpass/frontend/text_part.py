"""Gets at the text model of a vision-language model, whatever its other parts need."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import transformers


@contextmanager
def without_unbuildable_towers(config: Any) -> Iterator[None]:
    """A tower may need a library that text does not, such as timm. It is then left empty."""
    needed = config.model_type, config.get_text_config(decoder=True).model_type
    build = transformers.AutoModel.from_config

    def from_config(config: Any, **options: Any) -> Any:
        try:
            return build(config, **options)
        except ImportError:
            if config.model_type in needed:
                raise
            return torch.nn.Identity()

    with patch.object(transformers.AutoModel, "from_config", from_config):
        yield


def text_part(model: Any) -> Any:
    """Unwraps the language model of one that insists on an image, as BLIP-2 does. Most take text alone."""
    if model.config.get_text_config(decoder=True) is model.config or hasattr(model, "lm_head"):
        return model
    for child in model.children():
        if isinstance(child, transformers.GenerationMixin) and type(child.config) is not type(model.config):
            if model.can_generate():
                child.generation_config = model.generation_config
            return child
    return model
