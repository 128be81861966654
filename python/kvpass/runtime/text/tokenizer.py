"""Text to tokens and back, from the artifact's own files."""

from collections.abc import Collection, Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from kvpass.artifact.manifest import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, TextSettings
from kvpass.artifact.small_files import SmallFiles
from kvpass.errors import KVPassError, one_line
from kvpass.runtime.arguments import token_ids
from kvpass.runtime.text.backends import Backend, Stream, TokenizersBackend, TransformersBackend
from kvpass.runtime.text.control_tokens import ControlTokens, without_markers

# Enough of the prompt for a decoder to tell whether the next token starts a word.
_MOST_IDS = 2**31
_DECODING_CONTEXT = 8

Message = dict[str, str]


@contextmanager
def _encoding(text: str) -> Iterator[None]:
    try:
        text.encode()
        yield
    except UnicodeEncodeError as error:
        raise KVPassError(f"the prompt is not UTF-8 text: it has {text[error.start]!a}") from error
    except KVPassError:
        raise
    except Exception as error:  # tokenizers raises the bare class
        raise KVPassError(f"the tokenizer cannot take this text: {one_line(error)}") from error


class Tokenizer:
    def __init__(self, files: SmallFiles, settings: TextSettings) -> None:
        self.settings = settings
        self.exists = settings.needs_transformers or TOKENIZER_FILE in files
        self._loaded: Backend | None = None
        self._template: str | None = None
        try:
            if self.exists:
                self._loaded = (TransformersBackend if settings.needs_transformers else TokenizersBackend)(
                    files, settings
                )
            if CHAT_TEMPLATE_FILE in files:
                self._template = files.read(CHAT_TEMPLATE_FILE).decode("utf-8-sig")
        except (KVPassError, ModuleNotFoundError):
            raise
        except Exception as error:  # tokenizers raises the bare class
            raise KVPassError(
                f"the tokenizer in {files.folder} is damaged ({one_line(error)}); {files.way_out}"
            ) from error

    @property
    def backend(self) -> Backend:
        if self._loaded is None:
            reason = self.settings.refusal or "the artifact has no tokenizer"
            raise KVPassError(f"{reason}, so the prompt must be token ids")
        return self._loaded

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self.backend, self.settings, self._template, self.render_chat)

    @cached_property
    def fingerprint(self) -> int:
        """Equal for two tokenizers whose ids mean the same."""
        return hash(frozenset(self.backend.vocabulary().items()))

    def encode(self, prompt: str | list[Message], *, raw: bool = True) -> list[int]:
        """Text as it is, or unless `raw` as a user's turn; or messages, through the chat template."""
        backend = self.backend
        if not isinstance(prompt, str):
            return self.encode_chat(self._checked(prompt))
        if not prompt:
            raise KVPassError("the prompt is empty")
        if not raw:
            return self.encode_chat([self.message("user", prompt)])
        with _encoding(prompt):
            return backend.encode(prompt, add_special_tokens=True)

    def _checked(self, messages: object) -> list[Message]:
        if not (isinstance(messages, list) and messages) or not all(
            isinstance(each, dict) and all(isinstance(each.get(key), str) for key in ("role", "content"))
            for each in messages
        ):
            raise KVPassError("give text, or a list of messages that each have a role and a content")
        return [self.message(each["role"], each["content"]) for each in messages]

    def message(self, role: str, content: str, reasoning: str = "", ids: Collection[int] = ()) -> Message:
        """Control marks in it stay text, but for those among `ids`, which the model itself wrote."""
        with _encoding(content):
            made = {"role": role, "content": self.control_tokens.mark(content, ids)}
            # Templates know it by either name.
            thoughts = dict.fromkeys(
                ["reasoning_content", "thinking"], self.control_tokens.mark(reasoning, ids)
            )
        return made | thoughts if reasoning else made

    def render_chat(self, messages: list[Message]) -> str:
        """Up to where the model's answer starts. Without a template, the turns are lines of one text."""
        listed: list[dict[str, Any]] = list(messages)
        if self.settings.content_in_parts:
            listed = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in listed]
        with _encoding(""):
            if (own := self.backend.render_chat(listed)) is not None:
                return own
        if self._template is None:
            return "\n".join(message["content"] for message in messages)
        from kvpass.artifact.chat_template import render_chat  # here, as only a template needs jinja2

        return render_chat(self._template, listed, self.settings.special_tokens)

    def encode_chat(self, messages: list[Message]) -> list[int]:
        text, settings = self.render_chat(messages), self.settings
        # A tokenizer's template writes the start token itself; a processor's may leave it to the tokenizer.
        has_start = text.startswith(settings.special_tokens.get("bos_token") or "\0")
        is_whole = self._template is not None and (has_start or not settings.template_is_processors)
        with _encoding(without_markers(text)):
            return self.control_tokens.encode(text, add_special_tokens=not is_whole)

    def encode_after(self, tokens: list[int], text: str) -> list[int]:
        """`text` as it goes on from `tokens`. On its own, some tokenizers would start it with a space."""
        before = self.decode(tokens[-_DECODING_CONTEXT:], special_tokens=True)
        with _encoding(without_markers(text)):
            known, whole = (self.control_tokens.encode(each, False) for each in (before, before + text))
            return (
                whole[len(known) :]
                if whole[: len(known)] == known
                else self.control_tokens.encode(text, False)
            )

    def decode(self, tokens: Iterable[int], *, special_tokens: bool = False) -> str:
        ids = [] if isinstance(tokens, Sized) and not len(tokens) else token_ids(tokens, _MOST_IDS)
        return self.backend.decode(ids, special_tokens)

    def stream(self, prompt: list[int], *, special_tokens: bool = False) -> Stream:
        if not self.exists:
            return lambda token: ""
        # From a character's first byte: byte tokens decode as one run, and a broken start spoils it all.
        starts = range(max(len(prompt) - _DECODING_CONTEXT, 0), len(prompt))
        context = next((prompt[at:] for at in starts if "\ufffd" not in self.decode(prompt[at:])), [])
        return self.backend.stream(context, special_tokens)
