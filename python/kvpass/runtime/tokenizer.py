"""Text to tokens and back, from the artifact's own files and without transformers."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from kvpass.artifact.manifest import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, Manifest
from kvpass.errors import KVPassError

# Enough of the prompt for a decoder to tell whether the next token starts a word.
_DECODING_CONTEXT = 8


def _render_chat(template: str, messages: list[dict[str, Any]], special_tokens: dict[str, str]) -> str:
    """In a sandbox, with the settings and helpers that transformers gives chat templates."""
    import jinja2
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationBlock(Extension):
        """`{% generation %}` marks text for training, and renders as its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationBlock]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    helpers = {
        "raise_exception": raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    values = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return environment.from_string(template, helpers).render(**special_tokens, **values)
    except Exception as error:  # a template is a program, and may fail in any way
        raise KVPassError(f"the chat template failed ({error}); --raw skips it") from error


class Tokenizer:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._special_tokens, self._in_parts = manifest.text.special_tokens, manifest.text.content_in_parts
        self._backend, self._template = None, None
        try:
            if TOKENIZER_FILE in manifest.files:
                import tokenizers  # here, so that a host without it can still run token ids

                self._backend = tokenizers.Tokenizer.from_str(
                    (folder / TOKENIZER_FILE).read_text(encoding="utf-8-sig")
                )
                self._backend.no_truncation()
                self._backend.no_padding()
            if CHAT_TEMPLATE_FILE in manifest.files:
                self._template = (folder / CHAT_TEMPLATE_FILE).read_text(encoding="utf-8-sig")
        except Exception as error:  # tokenizers raises the bare class
            raise KVPassError(
                f"the tokenizer in {folder} is damaged ({error}); export the model again"
            ) from error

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
        parted = [
            message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages
        ]
        return _render_chat(self._template, parted if self._in_parts else messages, self._special_tokens)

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
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise KVPassError(f"the prompt is not UTF-8 text: it has {text[error.start]!a}") from error
        return list(self._needed().encode(text, add_special_tokens=add_special_tokens).ids)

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
