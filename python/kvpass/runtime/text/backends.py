"""Tokenizer backends: the tokenizers library, or transformers where tokenizer.json is not enough."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

from kvpass.artifact.manifest import TOKENIZER_FILE
from kvpass.artifact.manifest_parts import TextSettings
from kvpass.artifact.small_files import SmallFiles

_LONG_TEXT = 2**14  # characters, which take some 15 ms

Stream = Callable[[int], str]  # from each next token to the text that it completes


class Backend(Protocol):
    @property
    def added_tokens(self) -> dict[int, Any]:
        """Each has `content` and `special`."""

    def vocabulary(self) -> dict[str, int]: ...

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]: ...

    def encode_without_added(self, text: str) -> list[int]:
        """As if the vocabulary had no added tokens."""

    def tokens_after_normalising(self, text: str) -> list[tuple[int, int, int]]:
        """The id, start and end of each added token that is only there once the text is normalised."""

    def decode(self, ids: list[int], special_tokens: bool) -> str: ...

    def stream(self, context: list[int], special_tokens: bool) -> Stream: ...

    def render_chat(self, messages: list[dict[str, Any]], keywords: Mapping[str, Any]) -> str | None:
        """None unless the tokenizer has code of its own for this."""


class TokenizersBackend:
    def __init__(self, files: SmallFiles, settings: TextSettings) -> None:
        import tokenizers  # here, as token ids need none of it

        self._tokenizer = tokenizers.Tokenizer.from_str(files.read(TOKENIZER_FILE).decode("utf-8-sig"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = settings.split_special_tokens

    @cached_property
    def added_tokens(self) -> dict[int, Any]:
        return dict(self._tokenizer.get_added_tokens_decoder())

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) > _LONG_TEXT:  # only a batch releases the GIL, so that other threads' answers go on
            return list(
                self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            )
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_without_added(self, text: str) -> list[int]:
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        text = text if normalizer is None else normalizer.normalize_str(text)
        words = [text] if splitter is None else [word for word, _ in splitter.pre_tokenize_str(text)]
        return [token.id for word in words for token in self._tokenizer.model.tokenize(word)]

    def tokens_after_normalising(self, text: str) -> list[tuple[int, int, int]]:
        normalizer, added = self._tokenizer.normalizer, self.added_tokens
        if normalizer is None or not any(each.normalized for each in added.values()):
            return []
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return [
            (token, start, end)
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if token in added
            and added[token].content not in text[start:end]
            and normalizer.normalize_str(added[token].content) in normalizer.normalize_str(text[start:end])
        ]

    def decode(self, ids: list[int], special_tokens: bool) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=not special_tokens))

    def stream(self, context: list[int], special_tokens: bool) -> Stream:
        from tokenizers.decoders import DecodeStream

        decoder = DecodeStream(ids=context, skip_special_tokens=not special_tokens)

        def decode(token: int) -> str:
            nonlocal decoder
            try:
                return decoder.step(self._tokenizer, token) or ""
            except Exception:  # the model left a character unfinished; tokenizers raises the bare class
                decoder = DecodeStream(skip_special_tokens=not special_tokens)
                return "\ufffd" + (decoder.step(self._tokenizer, token) or "")

        return decode

    def render_chat(self, messages: list[dict[str, Any]], keywords: Mapping[str, Any]) -> str | None:
        return None


def load_with_transformers(files: SmallFiles, settings: TextSettings) -> Any:
    import transformers

    with files.on_disk() as folder:
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=settings.has_own_code, local_files_only=True
        )


class TransformersBackend:
    def __init__(self, files: SmallFiles, settings: TextSettings) -> None:
        import transformers

        self._tokenizer = load_with_transformers(files, settings)
        usual = transformers.PreTrainedTokenizerBase.apply_chat_template
        self._renders_chats = type(self._tokenizer).apply_chat_template is not usual

    @cached_property
    def added_tokens(self) -> dict[int, Any]:
        return dict(self._tokenizer.added_tokens_decoder)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def encode_without_added(self, text: str) -> list[int]:
        return list(self._tokenizer._encode_without_added_tokens(text))

    def tokens_after_normalising(self, text: str) -> list[tuple[int, int, int]]:
        return []

    def decode(self, ids: list[int], special_tokens: bool) -> str:
        known = [token for token in ids if token < len(self._tokenizer)]  # a model may pad its vocabulary
        keywords = {"skip_special_tokens": not special_tokens, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(known, **keywords))

    def stream(self, context: list[int], special_tokens: bool) -> Stream:
        shown, pending = list(context), []

        def decode(token: int) -> str:
            pending.append(token)
            before, text = self.decode(shown, special_tokens), self.decode(shown + pending, special_tokens)
            if len(text) <= len(before) or text.endswith("\ufffd"):
                return ""
            shown[:] = pending
            pending.clear()
            return text[len(before) :]

        return decode

    def render_chat(self, messages: list[dict[str, Any]], keywords: Mapping[str, Any]) -> str | None:
        if not self._renders_chats:
            return None
        ours = {"tokenize": False, "add_generation_prompt": True}
        return str(self._tokenizer.apply_chat_template(messages, **{**keywords, **ours}))
