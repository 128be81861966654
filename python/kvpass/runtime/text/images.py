"""Prompts with images. The model's own processor cuts them into tiles, so only these need transformers."""

import os
from typing import Any

import numpy as np

from kvpass.artifact.small_files import SmallFiles
from kvpass.artifact.vision import read_vision_settings
from kvpass.errors import KVPassError, one_line
from kvpass.paths import file_path
from kvpass.runtime.arguments import ImageToken
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.text.conversation import IMAGE, Conversation, Message
from kvpass.runtime.text.tokenizer import Tokenizer


def _open_image(image: Any) -> Any:
    from PIL import Image, ImageOps

    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, str | os.PathLike):
        raise KVPassError(f"an image must be a path or a PIL image, not {image!r:.40}")
    try:
        with Image.open(file_path(image, "an image")) as opened:
            return ImageOps.exif_transpose(opened)  # a loaded copy; the processor deals with transparency
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise KVPassError(
            f"cannot read the image {image}: {getattr(error, 'strerror', None) or error}"
        ) from error


def _load_processor(files: SmallFiles) -> Any:
    import transformers

    with files.on_disk() as folder:
        try:
            return transformers.AutoProcessor.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:  # whatever the processor's class raises
            raise KVPassError(
                f"cannot load the image processor in {files.folder}: {one_line(error)}"
            ) from error


class ImagePrompts:
    def __init__(self, files: SmallFiles, tokenizer: Tokenizer, engine: Engine) -> None:
        self.settings = read_vision_settings(files)
        self._files, self._tokenizer, self._engine = files, tokenizer, engine
        self._processor: Any = None

    def load_processor(self) -> Any:
        self._processor = self._processor or _load_processor(self._files)
        return self._processor

    @property
    def _mark(self) -> str:
        return str(self.load_processor().image_token)

    def _unplaced(self, text: str, images: list[Any]) -> int:
        """Images go first, unless the text marks their places."""
        if (marks := text.count(self._mark)) not in (0, len(images)):
            raise KVPassError(f"the prompt has {self._mark} {marks} times, for {len(images)} images")
        return 0 if marks else len(images)

    def message(self, text: str, images: list[Any]) -> Message:
        parts = [{"type": "image", "image": each} for each in images[: self._unplaced(text, images)]]
        return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}

    def process_raw(self, text: str, images: list[Any]) -> tuple[list[int], np.ndarray]:
        return self._expand(self._tokenizer.encode(self._mark * self._unplaced(text, images) + text), images)

    def process(self, chat: Conversation, images: list[Any]) -> tuple[list[int], np.ndarray]:
        """The prompt's token ids, and its tiles."""
        messages = chat.messages
        if not self._tokenizer.settings.content_in_parts:
            messages = [each | {"content": self._as_text(each["content"])} for each in messages]
        return self._expand(self._tokenizer.encode_chat(messages, chat.keywords), images)

    def _as_text(self, content: Any) -> str:
        if isinstance(content, str):
            return content
        return "".join(self._mark if part == IMAGE else part["text"] for part in content)

    def _expand(self, ids: list[int], images: list[Any]) -> tuple[list[int], np.ndarray]:
        """Puts all of an image's tokens in the place of its mark."""
        opened = [_open_image(image) for image in images]
        processor, mark, token = self.load_processor(), self._mark, self.settings.image_token
        try:
            # The processor sees only the images: not every one can keep typed marks as text.
            expanded = [
                processor(text=mark, images=[each], add_special_tokens=False, return_tensors="np")
                for each in opened
            ]
        except Exception as error:  # a processor may fail in any way
            raise KVPassError(f"the model's processor cannot take this prompt: {one_line(error)}") from error
        if ids.count(token) != len(opened):
            raise KVPassError(
                f"the chat template writes {mark} {ids.count(token)} times, for {len(opened)} images"
            )
        shape = self.settings.tile_shape
        for each in expanded:
            if list(each["pixel_values"].shape[-3:]) != shape or not np.all(
                each.get("pixel_attention_mask", True)
            ):
                raise KVPassError(
                    f"the processor gives tiles that do not fill the tower's {shape[1]} x {shape[2]} pixels"
                )
        runs = (each["input_ids"][0].tolist() for each in expanded)
        tiles = np.concatenate([each["pixel_values"].reshape(-1, *shape) for each in expanded])
        return [new for each in ids for new in (next(runs) if each == token else [each])], tiles

    def embed(self, ids: list[int], tiles: np.ndarray) -> list[int]:
        """The ids, with each image token carrying its embedding."""
        token, per_tile = self.settings.image_token, self.settings.tokens_per_tile
        if ids.count(token) != len(tiles) * per_tile:
            raise KVPassError(
                f"the prompt has {ids.count(token)} image tokens, but the images give {len(tiles) * per_tile}"
            )
        embeddings = (row for tile in tiles for row in self._engine.encode_tile(tile, per_tile))
        return [ImageToken(each, next(embeddings)) if each == token else each for each in ids]
