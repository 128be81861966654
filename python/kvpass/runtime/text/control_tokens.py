"""Keeps what a user types from becoming control tokens, as transformers' `sanitize_control_tokens` does.

Each control token in a message is put between two markers. They pass through the chat template, and say
afterwards which of the marks in its output were typed.
"""

import re
from collections.abc import Collection, Iterable
from functools import cached_property

from kvpass.artifact.manifest import TextSettings
from kvpass.errors import KVPassError
from kvpass.runtime.text.backends import Backend

_START, _END = "\U000f0000", "\U000f0001"  # private characters, as in transformers
_MARKER = re.compile(f"([{_START}{_END}])")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ControlTokens:
    def __init__(self, backend: Backend, settings: TextSettings, template: str | None) -> None:
        self._backend, self._settings, self._template = backend, settings, template
        self._ids = {each.content: token for token, each in backend.added_tokens.items()}

    def mark(self, text: str, unless: Collection[int] = ()) -> str:
        """Tokens whose ids are in `unless` stay control tokens."""
        text = _MARKER.sub("", text)
        for token, start, end in reversed(self._backend.disguised_tokens(text)):
            if token not in unless and self._is_control(token):
                middle = (start + end) // 2
                text = text[:middle] + _END + text[middle:]  # a lone marker parts the text
        typed = [each for each, token in self._ids.items() if each in text and token not in unless]
        if not (marks := [each for each in typed if self._is_control(self._ids[each])]):
            return text
        return any_of(marks).sub(f"{_START}\\g<0>{_END}", text)

    def encode(self, marked: str, add_special_tokens: bool) -> list[int]:
        if not _MARKER.search(marked):
            return self._backend.encode(marked, add_special_tokens)
        parts = [*_MARKER.split(marked), ""]
        ids = self._backend.encode(parts[0])
        for before, text, after in zip(parts[1::2], parts[2::2], parts[3::2], strict=False):
            is_typed_mark = (before, after) == (_START, _END) and text in self._ids
            ids += self._encode_mark(text) if is_typed_mark else self._encode_inside(text, plainly=False)
        return self._with_special_tokens(ids) if add_special_tokens else ids

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """Between those that the tokenizer puts around any text."""
        bare, whole = self._backend.encode("a"), self._backend.encode("a", True)
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), len(whole))
        return whole[:start] + ids + whole[start + len(bare) :]

    def _is_control(self, token: int) -> bool:
        added = self._backend.added_tokens[token]
        if added.special:
            return not self._settings.split_special_tokens
        if self._settings.chat_control_tokens:
            return added.content in self._settings.chat_control_tokens
        return not added.content.isspace() and added.content in self._template_text

    @cached_property
    def _template_text(self) -> str:
        if self._template is None:
            return ""
        from kvpass.artifact.chat_template import literal_text

        return literal_text(self._template)

    def _encode_inside(self, text: str, *, plainly: bool) -> list[int]:
        """After a line break that is taken off again, as some tokenizers start every text with a space."""
        encode = self._backend.encode_plainly if plainly else self._backend.encode
        line_break, ids = self._backend.encode("\n"), encode(f"\n{text}")
        if not text:
            return []
        return ids[len(line_break) :] if ids[: len(line_break)] == line_break else encode(text)

    def _encode_mark(self, text: str) -> list[int]:
        if self._ids[text] not in (ids := self._encode_inside(text, plainly=True)):
            return ids
        # It is a word of the plain vocabulary too.
        ids = [token for character in text for token in self._encode_inside(character, plainly=True)]
        if self._ids[text] in ids:
            raise KVPassError(f"the tokenizer cannot write {text!r} as plain text; remove it, or use --raw")
        return ids
