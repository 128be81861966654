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

    def process(self, prompt: str, images: list[Any], raw: bool) -> tuple[list[int], np.ndarray]:
        """The prompt's token ids, and its tiles. Images go first, unless the text marks their places."""
        from kvpass.artifact.chat_template import template_time_limit

        opened = [_open_image(image) for image in images]
        self._processor = processor = self._processor or _load_processor(self._files)
        mark = str(processor.image_token)
        if (marks := prompt.count(mark)) not in (0, len(opened)):
            raise KVPassError(f"the prompt has {mark} {marks} times, for {len(opened)} images")
        unplaced = 0 if marks else len(opened)
        token = self.settings.image_token
        message = self._tokenizer.message("user", prompt, ids=[token])  # also refuses what is not UTF-8
        prompt = prompt if raw else message["content"]
        try:
            text, needs_start = mark * unplaced + prompt, True
            if not raw and processor.chat_template is not None:
                content = [*[{"type": "image"}] * unplaced, {"type": "text", "text": prompt}]
                with template_time_limit():
                    text = processor.apply_chat_template(
                        [{"role": "user", "content": content}], add_generation_prompt=True
                    )
                needs_start = not text.startswith(processor.tokenizer.bos_token or "\0")
            ids = self._tokenizer.control_tokens.encode(text, needs_start)
            # The processor sees only the images: not every one can keep typed marks as text.
            expanded = [
                processor(text=mark, images=[each], add_special_tokens=False, return_tensors="np")
                for each in opened
            ]
        except Exception as error:  # a processor, with its template, may fail in any way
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
