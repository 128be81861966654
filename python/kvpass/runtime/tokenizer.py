"""Text to tokens and back, from the artifact's own files and without transformers."""

import logging
from codecs import BOM_UTF8
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from kvpass.artifact.integrity import is_intact
from kvpass.artifact.manifest import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, Manifest
from kvpass.errors import KVPassError, one_line
from kvpass.installation import way_to_install

log = logging.getLogger(__name__)

# Enough of the prompt for a decoder to tell whether the next token starts a word.
_DECODING_CONTEXT = 8


class Tokenizer:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._special_tokens, self._in_parts = manifest.text.special_tokens, manifest.text.content_in_parts
        self._backend, self._template = None, None
        try:
            if TOKENIZER_FILE in manifest.files:
                import tokenizers  # here, so that a host without it can still run token ids

                self._backend = tokenizers.Tokenizer.from_buffer(
                    (folder / TOKENIZER_FILE).read_bytes().removeprefix(BOM_UTF8)
                )
                self._backend.no_truncation()
                self._backend.no_padding()
            if CHAT_TEMPLATE_FILE in manifest.files:
                self._template = (folder / CHAT_TEMPLATE_FILE).read_text(encoding="utf-8-sig")
        except (ModuleNotFoundError, AttributeError) as error:  # the second from its release 1.0
            raise KVPassError(f"text needs tokenizers 0.23; {way_to_install('tokenizers')}") from error
        except Exception as error:  # tokenizers raises the bare class
            raise KVPassError(
                f"the tokenizer in {folder} is damaged ({one_line(error)}); export the model again"
            ) from error
        for name in (TOKENIZER_FILE, CHAT_TEMPLATE_FILE):
            if name in manifest.files and not is_intact(folder, manifest, name):  # people do edit these
                log.warning("warning: %s has changed since the export", folder / name)

    @property
    def exists(self) -> bool:
        return self._backend is not None

    @cached_property
    def fingerprint(self) -> int:
        """Equal for two tokenizers whose ids mean the same."""
        return hash(frozenset(self._needed().get_vocab().items()))

    def encode(self, prompt: str, *, raw: bool) -> list[int]:
        self._needed()
        if not prompt:
            raise KVPassError("the prompt is empty")
        if raw or self._template is None:
            return self._encode(prompt, add_special_tokens=True)
        return self.encode_chat([{"role": "user", "content": prompt}])

    def render_chat(self, messages: list[dict[str, str]]) -> str:
        """Up to where the model's answer starts. Without a template, the turns are lines of one text."""
        if self._template is None:
            return "\n".join(message["content"] for message in messages)
        from kvpass.runtime.chat_template import render_chat  # here, as only a template needs jinja2

        parted = [
            message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages
        ]
        return render_chat(self._template, parted if self._in_parts else messages, self._special_tokens)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        text = self.render_chat(messages)
        # A tokenizer's template writes the start token itself; a processor's may leave it to the tokenizer.
        lacks_start = self._in_parts and not text.startswith(self._special_tokens.get("bos_token") or "\0")
        return self._encode(text, add_special_tokens=self._template is None or lacks_start)

    def encode_after(self, tokens: list[int], text: str) -> list[int]:
        """`text` as it goes on from `tokens`. On its own, some tokenizers would start it with a space."""
        before = self.decode(tokens[-_DECODING_CONTEXT:], special_tokens=True)
        known, whole = self._encode(before), self._encode(before + text)
        return whole[len(known) :] if whole[: len(known)] == known else self._encode(text)

    def decode(self, tokens: list[int], *, special_tokens: bool = False) -> str:
        return str(self._needed().decode(tokens, skip_special_tokens=not special_tokens))

    def _needed(self) -> Any:
        if self._backend is None:
            raise KVPassError("the artifact has no tokenizer, so the prompt must be token ids")
        return self._backend

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        backend = self._needed()
        try:
            text.encode()
            return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
        except UnicodeEncodeError as error:
            raise KVPassError(f"the prompt is not UTF-8 text: it has {text[error.start]!a}") from error
        except Exception as error:  # tokenizers raises the bare class
            raise KVPassError(f"the tokenizer cannot take this text: {one_line(error)}") from error

    def stream(self, prompt: list[int]) -> Callable[[int], str]:
        """A function from each next token to the text that it completes."""
        backend = self._backend
        if backend is None:
            return lambda token: ""
        from tokenizers.decoders import DecodeStream

        # From a character's first byte: byte tokens decode as one run, and a broken start spoils it all.
        starts = range(max(len(prompt) - _DECODING_CONTEXT, 0), len(prompt))
        context = next((prompt[at:] for at in starts if "\ufffd" not in backend.decode(prompt[at:])), [])
        decoder = DecodeStream(ids=context, skip_special_tokens=True)

        def decode(token: int) -> str:
            nonlocal decoder
            try:
                return decoder.step(backend, token) or ""
            except Exception:  # the model left a character unfinished; tokenizers raises the bare class
                decoder = DecodeStream(skip_special_tokens=True)
                return "\ufffd" + (decoder.step(backend, token) or "")

        return decode
