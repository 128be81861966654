"""Turns what a caller gives as a prompt into token ids."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kvpass.artifact.manifest import Manifest
from kvpass.artifact.small_files import SmallFiles
from kvpass.errors import KVPassError
from kvpass.runtime.arguments import token_ids
from kvpass.runtime.cache.cache import ContextFullError
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.device.sizes import way_to_more_context
from kvpass.runtime.text.control_tokens import count_typed_marks
from kvpass.runtime.text.conversation import Conversation, conversation_of, is_messages
from kvpass.runtime.text.images import ImagePrompts
from kvpass.runtime.text.tokenizer import Tokenizer
from kvpass.runtime.text.tools import Tools

# Far above any real text, but tokenizing a gigabyte only to refuse it would take minutes.
_MAX_CHARACTERS_PER_TOKEN = 256


class Prompt(NamedTuple):
    given: Any  # text, token ids or messages
    raw: bool = False
    image: Any = None
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    tools: Tools | None = None

    @property
    def images(self) -> list[Any]:
        image = self.image
        return list(image) if isinstance(image, list | tuple) else [] if image is None else [image]


class Encoded(NamedTuple):
    ids: list[int]
    tiles: np.ndarray | None = None  # of its images
    conversation: Conversation | None = None  # if it went through the chat template


def _characters(given: Any, most: int) -> int:
    """Counts those of all its texts, and stops beyond `most`. Each message adds one token's worth."""
    if not is_messages(given):
        return len(given) if isinstance(given, str) else 0
    count, left = _MAX_CHARACTERS_PER_TOKEN * len(given), list(given)
    while left and count <= most:
        each = left.pop()
        count += len(each) if isinstance(each, str) else 1
        left += each.values() if isinstance(each, Mapping) else each if isinstance(each, list | tuple) else []
    return count


class PromptEncoder:
    def __init__(self, files: SmallFiles, manifest: Manifest, tokenizer: Tokenizer, engine: Engine) -> None:
        self._files, self._manifest, self._tokenizer, self._engine = files, manifest, tokenizer, engine

    @cached_property
    def images(self) -> ImagePrompts:
        return ImagePrompts(self._files, self._tokenizer, self._engine)

    def encode(self, prompt: Prompt, context: int) -> Encoded:
        most = _MAX_CHARACTERS_PER_TOKEN * context
        if (count := _characters(prompt.given, most)) > most:
            raise self._too_long(f"{count:,} characters", context)
        encoded = self._encode(prompt, context)
        return encoded._replace(ids=token_ids(encoded.ids, self._manifest.interface.vocab_size))

    def _too_long(self, size: str, context: int) -> ContextFullError:
        way = way_to_more_context(self._manifest, context)
        return ContextFullError(f"the context of {context} tokens is full: the prompt has {size}; {way}")

    def _encode(self, prompt: Prompt, context: int) -> Encoded:
        given, images, tokenizer = prompt.given, prompt.images, self._tokenizer
        is_text = isinstance(given, str)
        if is_text and not given and not images:
            raise KVPassError("the prompt is empty")
        if images and not is_text:
            raise KVPassError(
                "a prompt with --image must be text; in messages, an image is a part of a content"
            )
        if is_messages(given) and prompt.raw:
            raise KVPassError("messages need the chat template, so --raw cannot apply")
        if not is_messages(given) and (prompt.raw or not is_text):
            if prompt.system is not None or prompt.chat_template_kwargs or prompt.tools:
                raise KVPassError(
                    "--system, --tools and --chat-template-kwargs need the chat template, "
                    "which --raw and token ids skip"
                )
            if images:
                return Encoded(*self.images.process_raw(given, images))
            return Encoded(tokenizer.encode(given) if is_text else given)
        messages, kept = given, []
        if images:
            messages, kept = [self.images.message(given, images)], [self.images.settings.image_token]
        elif is_text:
            messages = [tokenizer.turn(given)]
        chat = conversation_of(
            tokenizer, messages, prompt.system, prompt.tools, prompt.chat_template_kwargs, kept
        )
        if (count := count_typed_marks(chat.messages)) > context:  # each takes long to encode
            raise self._too_long(f"{count:,} control tokens", context)
        if images := chat.images or images:
            return Encoded(*self.images.process(chat, images), chat)
        return Encoded(chat.encode(tokenizer), None, chat)
