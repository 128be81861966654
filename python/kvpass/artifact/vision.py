"""The files of an artifact that takes images."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from kvpass.artifact.integrity import check_files
from kvpass.artifact.manifest import Manifest, typed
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


def read_vision_settings(folder: Path, manifest: Manifest) -> VisionSettings:
    if VISION_FILE not in manifest.files:
        raise KVPassError("the model has no vision tower that kvpass compiles, so it takes no image")
    check_files(folder, manifest, [VISION_FILE, VISION_MODULE_FILE, VISION_WEIGHTS_FILE])
    try:
        settings: VisionSettings = typed(
            VisionSettings, json.loads((folder / VISION_FILE).read_bytes()), "it"
        )
    except (OSError, ValueError, RecursionError) as error:
        raise KVPassError(f"{folder / VISION_FILE} is damaged ({error}); export the model again") from error
    return settings
