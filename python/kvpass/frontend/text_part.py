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
    text, build = config.get_text_config(decoder=True), transformers.AutoModel.from_config

    def from_config(part: Any, **options: Any) -> Any:
        try:
            return build(part, **options)
        except ImportError:
            if part.model_type in (config.model_type, text.model_type):
                raise
            return torch.nn.Identity()

    with patch.object(transformers.AutoModel, "from_config", from_config):
        yield


def text_part(model: Any) -> Any:
    """Most take text alone. One that wraps a whole language model may insist on an image, as BLIP-2 does."""
    if model.config.get_text_config(decoder=True) is model.config or hasattr(model, "lm_head"):
        return model
    for child in model.children():
        if (
            isinstance(child, transformers.GenerationMixin)
            and child.config.model_type != model.config.model_type
        ):
            if model.can_generate():
                child.generation_config = model.generation_config
            return child
    return model
