"""Keeps what a user types from becoming control tokens, as transformers' `sanitize_control_tokens` does.

Each control token in a message is put between two markers. They pass through the chat template, and say
afterwards which of the marks in its output were typed. A piece of one, which the template could complete,
gets a third marker at its edge.
"""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache, cached_property
from itertools import accumulate, pairwise

from kvpass.artifact.manifest_parts import TextSettings
from kvpass.errors import KVPassError
from kvpass.runtime.text.backends import Backend

_START, _END, _EDGE = map(chr, range(0xD800, 0xD803))  # lone surrogates, which no valid text has
_ANY_MARKER = re.compile(f"([{_START}{_END}{_EDGE}])")
_MARKER = re.compile(f"([{_START}{_END}])")
_BRACKETED = re.compile(r"<[^<>\n]{1,64}>|\[[^<>\[\]\n]{1,64}\]")
_BARRED = ("<|", "<\uff5c")  # only control tokens start so
# A template may refuse some of these.
_SAMPLE_ROLES = (["user"], ["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool"])


class _Marked(str):
    """Its repr keeps the markers unescaped, as a template may print a list that holds it."""

    def __repr__(self) -> str:
        return re.sub(
            r"\\\\|\\u(d80[0-2])",
            lambda match: chr(int(match[1], 16)) if match[1] else match[0],
            super().__repr__(),
        )


def without_markers(text: str) -> str:
    return _ANY_MARKER.sub("", text)


def count_typed_marks(value: object) -> int:
    """In all the strings of a value that `mark` has been applied to."""
    return repr(value).count(_END)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class _Pieces:
    """The ways to cut each of the marks in two."""

    def __init__(self, marks: list[str]) -> None:
        self.marks, self.longest = "\0".join(marks), max(map(len, marks), default=0)
        self.rests: dict[str, list[str]] = {}  # by the start
        for mark in marks:
            for at in range(1, len(mark)):
                self.rests.setdefault(mark[:at], []).append(mark[at:])
        self.endings = {each for rests in self.rests.values() for each in rests}


class ControlTokens:
    def __init__(
        self,
        backend: Backend,
        settings: TextSettings,
        template: str | None,
        render_chat: Callable[[list[dict[str, str]]], str],
    ) -> None:
        self._backend, self._settings = backend, settings
        self._template, self._render_chat = template, render_chat
        self._ids = {each.content: token for token, each in backend.added_tokens.items()}

    def mark(self, text: str, unless: Collection[int] = ()) -> str:
        """Tokens whose ids are in `unless` stay control tokens."""
        normalised = [
            each for each in self._backend.tokens_after_normalising(text) if self._is_control(each[0])
        ]
        found = normalised or self._unlisted_marks(text)
        middles = [(start + end) // 2 for token, start, end in found if token not in unless]
        # A lone marker splits the text there.
        marked = _END.join(text[start:end] for start, end in pairwise([0, *middles, len(text)]))
        typed = [each for each, token in self._ids.items() if each in marked and token not in unless]
        if marks := [each for each in typed if self._is_control(self._ids[each])]:
            marked = any_of(marks).sub(f"{_START}\\g<0>{_END}", marked)
        marked = self._with_edges(marked)
        return text if marked == text else _Marked(marked)

    def _with_edges(self, text: str) -> str:
        """Marks each end that a template could complete into a control token.

        The marker goes inside any white space, which a template may trim. A single word is left as it is, as
        a template may compare it.
        """
        if re.fullmatch(r"/?\w*", core := text.strip()):
            return text
        pieces, sizes = self._pieces, range(1, min(len(core), self._pieces.longest) + 1)
        is_inner = len(core) < pieces.longest and core in pieces.marks
        before = _EDGE * (is_inner or any(core[:size] in pieces.endings for size in sizes))
        after = _EDGE * (is_inner or any(core[-size:] in pieces.rests for size in sizes))
        return text.replace(core, before + core + after, 1) if before or after else text

    def _without_edges(self, marked: str) -> str:
        """Removes the edge markers. One that is inside a control token splits the text there."""
        parts, pieces = marked.split(_EDGE), self._pieces
        whole = "".join(parts)

        def is_inside(at: int) -> bool:
            starts = range(max(at - pieces.longest, 0), at)
            return any(whole.startswith(tuple(pieces.rests.get(whole[each:at], ())), at) for each in starts)

        ends = accumulate(map(len, parts))
        return "".join(part + _END * is_inside(at) for part, at in zip(parts, ends, strict=True))

    @cached_property
    def _pieces(self) -> _Pieces:
        return _Pieces([each for each, token in self._ids.items() if self._is_control(token)])

    def encode(self, marked: str, add_special_tokens: bool) -> list[int]:
        marked = self._without_edges(marked) if _EDGE in marked else marked
        if not _MARKER.search(marked):
            return self._backend.encode(marked, add_special_tokens)
        parts = [*_MARKER.split(marked), ""]
        ids, encode_mark = self._backend.encode(parts[0]), cache(self._encode_mark)
        for before, text, after in zip(parts[1::2], parts[2::2], parts[3::2], strict=False):
            is_typed_mark = (before, after) == (_START, _END) and text in self._ids
            if is_typed_mark:
                ids += encode_mark(text, is_first=not ids)
            else:
                ids += self._encode_inside(text, plainly=False)
        return self._with_special_tokens(ids) if add_special_tokens else ids

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """Adds those that the tokenizer puts around any text, such as the start token."""
        bare, whole = self._backend.encode("a"), self._backend.encode("a", True)
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), len(whole))
        return whole[:start] + ids + whole[start + len(bare) :]

    def _is_control(self, token: int) -> bool:
        added = self._backend.added_tokens[token]
        if added.special:
            return not self._settings.split_special_tokens
        return self._is_chat_mark(added.content)

    def _is_chat_mark(self, text: str) -> bool:
        if self._settings.chat_control_tokens:
            return text in self._settings.chat_control_tokens
        return not text.isspace() and (text in self._template_text or text in self._rendered_marks)

    def _unlisted_marks(self, text: str) -> list[tuple[int, int, int]]:
        """The id, start and end of each mark that a tokenizer's code matches, though it is no added token."""
        found = []
        for match in _BRACKETED.finditer(text) if self._settings.needs_transformers else ():
            if (mark := match[0]) not in self._ids and (mark.startswith(_BARRED) or self._is_chat_mark(mark)):
                ids = self._encode_inside(mark, plainly=False)
                if len(ids) == 1:
                    found.append((ids[0], *match.span()))
        return found

    @cached_property
    def _rendered_marks(self) -> set[str]:
        """A template may put a mark together, as in `'<|' + role + '|>'`."""
        marks: set[str] = set()
        for roles in _SAMPLE_ROLES:
            with suppress(KVPassError):
                chat = self._render_chat([{"role": role, "content": "a"} for role in roles])
                marks.update(_BRACKETED.findall(chat))
        return marks

    @cached_property
    def _template_text(self) -> str:
        if self._template is None:
            return ""
        from kvpass.artifact.chat_template import literal_text

        return literal_text(self._template)

    def _encode_inside(self, text: str, *, plainly: bool) -> list[int]:
        """Encodes it after a line break, and drops that: some tokenizers start every text with a space."""
        if not text:
            return []
        encode = self._backend.encode_without_added if plainly else self._backend.encode
        line_break, ids = self._backend.encode("\n"), encode(f"\n{text}")
        return ids[len(line_break) :] if ids[: len(line_break)] == line_break else encode(text)

    def _encode_mark(self, text: str, *, is_first: bool) -> list[int]:
        # Whole; or by characters, if it is a word of the plain vocabulary too.
        for first, *rest in ([text], list(text)):
            ids = (
                self._backend.encode_without_added(first)
                if is_first
                else self._encode_inside(first, plainly=True)
            )
            ids += [token for each in rest for token in self._encode_inside(each, plainly=True)]
            if self._ids[text] not in ids:
                return ids
        raise KVPassError(f"the tokenizer cannot write {text!r} as plain text; remove it, or use --raw")
