"""Text to tokens and back, from the artifact's own files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

from kvpass.artifact.manifest import CHAT_TEMPLATE_FILE, TOKENIZER_FILE
from kvpass.artifact.manifest_parts import TextSettings
from kvpass.artifact.small_files import SmallFiles
from kvpass.errors import KVPassError, one_line
from kvpass.runtime.arguments import token_ids
from kvpass.runtime.text.backends import (
    Backend,
    Stream,
    TokenizersBackend,
    TransformersBackend,
    load_with_transformers,
)
from kvpass.runtime.text.control_tokens import ControlTokens, without_markers
from kvpass.runtime.text.conversation import Message, conversation_of, is_messages
from kvpass.runtime.text.matchers import Matchers
from kvpass.runtime.text.token_bytes import TokenBytes
from kvpass.runtime.text.tools import tools_of

_MAX_IDS = 2**31
_DECODING_CONTEXT = 8  # enough of the prompt for a decoder to tell whether the next token starts a word
_SAMPLE_TOOL = {
    "name": "kvpass_sample",
    "description": "",
    "parameters": {"type": "object", "properties": {}},
}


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
    def __init__(self, files: SmallFiles, settings: TextSettings, logit_count: int = 0) -> None:
        self.settings, self._files, self._logit_count = settings, files, logit_count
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

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self.backend)

    @cached_property
    def marks(self) -> dict[str, int]:
        """The added tokens, but for those that are only white space."""
        added = self.backend.added_tokens
        return {each.content: token for token, each in added.items() if each.content.strip()}

    def special_token(self, text: str) -> int | None:
        token = self.marks.get(text)
        return token if token is not None and self.backend.added_tokens[token].special else None

    @cached_property
    def matchers(self) -> Matchers:
        tokens = list(map(self.token_bytes, range(self._logit_count)))
        return Matchers(tokens, self.marks)

    def for_transformers(self) -> Any:
        if not self.exists:
            raise KVPassError("the artifact has no tokenizer, so give one as tokenizer=")
        return load_with_transformers(self._files, self.settings)

    def template_mentions(self, word: str) -> bool:
        return word in (self._template or "")

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the chat template shows them to the model."""
        text = self._with_tool(_SAMPLE_TOOL)
        # A template that fails on the sample does use tools, and may take the caller's.
        return text is None or str(_SAMPLE_TOOL["name"]) in text

    @cached_property
    def needs_descriptions(self) -> bool:
        """Whether the chat template fails on a tool without one, as gpt-oss's does."""
        return self._with_tool({key: _SAMPLE_TOOL[key] for key in ("name", "parameters")}) is None

    def _with_tool(self, function: Mapping[str, Any]) -> str | None:
        tools = [{"type": "function", "function": function}]
        try:
            return self.render_chat([{"role": "user", "content": "a"}], {"tools": tools})
        except KVPassError:
            return None

    def encode(
        self,
        prompt: str | list[Message],
        *,
        raw: bool = True,
        tools: list[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Text as it is, or unless `raw` as a user's turn; or messages, through the chat template."""
        backend = self.backend
        if isinstance(prompt, str):
            if raw and not (tools or chat_template_kwargs):
                with _encoding(prompt):
                    return backend.encode(prompt, add_special_tokens=True)
            prompt = [self.turn(prompt)]
        if not is_messages(prompt):
            raise KVPassError("give text, or a list of messages that each have a role and a content")
        chat = conversation_of(self, prompt, None, tools_of(tools, None, True), chat_template_kwargs)
        if chat.images:
            raise KVPassError("an image has no token ids; give these messages to generate")
        return chat.encode(self)

    @staticmethod
    def turn(text: str) -> Message:
        if not text:
            raise KVPassError("the prompt is empty")
        return {"role": "user", "content": text}

    def marked(self, value: Any, kept: Collection[int] = ()) -> Any:
        """A copy of a JSON-like value, in whose strings control tokens stay text, but for the ids `kept`."""

        @cache
        def mark(text: str) -> str:
            with _encoding(text):
                return self.control_tokens.mark(text, kept)

        def walk(each: Any) -> Any:
            if isinstance(each, Mapping):
                return {walk(key): walk(inner) for key, inner in each.items()}
            if isinstance(each, list | tuple):
                return list(map(walk, each))
            return mark(each) if isinstance(each, str) else each

        try:
            return walk(value)
        except RecursionError as error:
            raise KVPassError("the messages, tools or template keywords are nested too deeply") from error

    def message(self, role: str, content: str, reasoning: str = "", ids: Collection[int] = ()) -> Message:
        """Control marks in it stay text, but for those among `ids`, which the model itself wrote."""
        made = {"role": role, "content": self.marked(content, ids)}
        # Templates know it by either name.
        thoughts = dict.fromkeys(["reasoning_content", "thinking"], self.marked(reasoning, ids))
        return made | thoughts if reasoning else made

    def render_chat(self, messages: list[Message], keywords: Mapping[str, Any] | None = None) -> str:
        """Up to where the model's answer starts. Without a template, the turns are lines of one text."""
        listed, keywords = messages, keywords or {}
        if self.settings.content_in_parts:
            listed = [
                each | {"content": [{"type": "text", "text": each["content"]}]}
                if isinstance(each["content"], str)
                else each
                for each in listed
            ]
        with _encoding(""):
            if (own := self.backend.render_chat(listed, keywords)) is not None:
                return own
        if self._template is None:
            return "\n".join(message["content"] for message in messages)
        from kvpass.artifact.chat_template import render_chat  # here, as only a template needs jinja2

        return render_chat(self._template, listed, {**keywords, **self.settings.special_tokens})

    def encode_chat(self, messages: list[Message], keywords: Mapping[str, Any] | None = None) -> list[int]:
        text, settings = self.render_chat(messages, keywords), self.settings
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
        ids = [] if isinstance(tokens, Sized) and not len(tokens) else token_ids(tokens, _MAX_IDS)
        return self.backend.decode(ids, special_tokens)

    def stream(self, prompt: list[int], *, special_tokens: bool = False) -> Stream:
        if not self.exists:
            return lambda token: ""
        # From a character's first byte: byte tokens decode as one run, and a broken start spoils it all.
        starts = range(max(len(prompt) - _DECODING_CONTEXT, 0), len(prompt))
        context = next((prompt[at:] for at in starts if "\ufffd" not in self.decode(prompt[at:])), [])
        return self.backend.stream(context, special_tokens)
