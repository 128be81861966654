"""The files of an artifact that takes images."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from kvpass.artifact.small_files import SmallFiles
from kvpass.errors import KVPassError

VISION_FILE = "vision.json"
VISION_MODULE_FILE = "vision.vmfb"
VISION_WEIGHTS_FILE = "vision.irpa"
ENCODER = "encode_tile"


@dataclass(frozen=True)
class VisionSettings:
    image_token: int  # stands in a prompt for each of a tile's embeddings
    tile_shape: list[int]  # channels, height, width
    tokens_per_tile: int

    def write(self, folder: Path) -> None:
        (folder / VISION_FILE).write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")


def read_vision_settings(files: SmallFiles) -> VisionSettings:
    if VISION_FILE not in files:
        raise KVPassError("the model has no vision tower that kvpass compiles, so it takes no image")
    return msgspec.json.decode(files.read(VISION_FILE, may_be_edited=False), type=VisionSettings)
