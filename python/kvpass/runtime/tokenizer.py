"""Text to tokens and back, from the artifact's own files and without transformers."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from tokenizers.decoders import DecodeStream

from kvpass.artifact.manifest import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, Manifest
from kvpass.errors import KVPassError

# Enough of the prompt for a decoder to tell whether the next token starts a word.
_DECODING_CONTEXT = 8


def _render_chat(template: str, messages: list[dict[str, str]], special_tokens: dict[str, str]) -> str:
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
        self._special_tokens = manifest.text.special_tokens
        self._backend, self._template = None, None
        try:
            if TOKENIZER_FILE in manifest.files:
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

    def encode(self, prompt: str, *, raw: bool) -> list[int]:
        if self._backend is None:
            raise KVPassError("the artifact has no tokenizer, so the prompt must be token ids")
        if not prompt:
            raise KVPassError("the prompt is empty")
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise KVPassError(f"the prompt is not UTF-8 text (at character {error.start})") from error
        if raw or self._template is None:
            return list(self._backend.encode(prompt).ids)
        chat = _render_chat(self._template, [{"role": "user", "content": prompt}], self._special_tokens)
        return list(self._backend.encode(chat, add_special_tokens=False).ids)

    def stream(self, prompt: list[int]) -> Callable[[int], str]:
        """A function from each next token to the text that it completes."""
        backend = self._backend
        if backend is None:
            return lambda token: ""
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
