"""Traces a vision tower: one tile of pixels in, and the embeddings that stand in for its tokens out."""

from collections.abc import Callable
from typing import Any

import torch

from kvpass.frontend.programs import export_program


def _through_connector(model: Any, pixels: Any) -> Any:
    """These models' `get_image_features` first drops blank tiles, which no trace can follow."""
    return model.connector(model.vision_model(pixel_values=pixels).last_hidden_state)[0]


def _by_own_method(model: Any, pixels: Any) -> Any:
    return model.get_image_features(pixels).pooler_output[0]


# Listed by name, because no trace of the tower shows that its features only take the place of tokens. Other
# models also change the text's mask or positions around an image.
_TOWERS: dict[str, Callable[[Any, Any], Any]] = {
    "idefics3": _through_connector,
    "smolvlm": _through_connector,
    "llava": _by_own_method,
}
IMAGE_MODEL_TYPES = tuple(_TOWERS)


class _TowerCall(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Any) -> Any:
        return _TOWERS[self.model.config.model_type](self.model.model, pixels)


def takes_images(config: Any) -> bool:
    """Pixtral's tower, in a LLaVA, takes images of any size, which one trace cannot."""
    return config.model_type in _TOWERS and config.vision_config.model_type != "pixtral"


def tile_shape(config: Any) -> tuple[int, int, int]:
    tower = config.vision_config
    return tower.num_channels, tower.image_size, tower.image_size


def as_pixel_values(config: Any, tiles: Any) -> Any:
    """One prompt's tiles, as the whole model takes them."""
    return tiles[None] if _TOWERS[config.model_type] is _through_connector else tiles


def trace_tower(model: Any) -> Any:
    return export_program(_TowerCall(model), (torch.zeros(1, *tile_shape(model.config)),))
