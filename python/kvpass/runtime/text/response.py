"""Splits a streaming answer into reasoning, content and tool calls, by transformers' response templates."""

import json
from typing import Any

from kvpass.errors import KVPassError, one_line
from kvpass.runtime.text.calls import MarkedCalls
from kvpass.runtime.text.control_tokens import any_of
from kvpass.runtime.text.grammar import Frame
from kvpass.runtime.text.tokenizer import Tokenizer
from kvpass.runtime.text.tools import ToolCall

_PROMPT_END = 256  # tokens; a template may open the reasoning itself, after the last message
_BREAK = "\ufdd2"  # not a character, so it is in no text
_CONTENT_ALONE: dict[str, Any] = {"start_anchor_pattern": r"\Z", "fields": {"content": {}}}
_CHANNELS = Frame(
    ("<|channel|>analysis<|message|>", "<|end|>"),
    after_reasoning="<|start|>assistant",
    before_content="<|channel|>final<|message|>",
)


def _mark(field: dict[str, Any], key: str) -> str | None:
    marks = field.get(key)
    return marks[0] if isinstance(marks, list) else marks


class ResponseReader:
    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], calls: MarkedCalls | None, keeps_spaces: bool
    ) -> None:
        """With `keeps_spaces`, the content keeps any that it starts with."""
        from transformers.utils.chat_parsing import ResponseParser  # this much of it needs no torch

        self._added, self._calls, self._keeps_spaces = tokenizer.backend.added_tokens, calls, keeps_spaces
        self._tokens, self._marks = tokenizer.marks, any_of(tokenizer.marks)
        self._specials = any_of(each.content for each in self._added.values() if each.special)
        self._longest = max((len(each.content) for each in self._added.values()), default=0)
        self._decode = tokenizer.stream(prompt[:-_PROMPT_END], special_tokens=True)
        self._plain_tail = ""
        prefix = "".join(map(self._decode_escaped, prompt[-_PROMPT_END:]))
        template = tokenizer.settings.response_template or _CONTENT_ALONE
        try:
            ResponseParser(template, prefix="")
        except (ValueError, TypeError) as error:
            raise KVPassError(
                f"the manifest's response_template is damaged: {one_line(error)}; export the model again"
            ) from error
        self._fields: dict[str, Any] = template["fields"]
        for_calls = {"call": calls.as_text} if calls else {}
        self._parser = ResponseParser(template | {"fields": self._fields | for_calls}, prefix=prefix)
        # Content that no delimiter opens runs to the end, so a later reasoning mark is text. Channels differ.
        others = dict(self._fields)
        content = others.pop("content", {})
        self._content_parser = None
        if others.keys() == {"reasoning_content"} and not content.keys() & {"open", "open_pattern"}:
            self._content_parser = ResponseParser(template | {"fields": {"content": content} | for_calls}, "")
        self._started: set[str] = set()
        self._found: list[ToolCall] = []

    def frame(self) -> Frame:
        """Before anything is read."""
        reasoning, content = self._fields.get("reasoning_content", {}), self._fields.get("content", {})
        if "header" in self._fields or {"<|channel|>", "<|message|>"} <= self._tokens.keys():
            return _CHANNELS
        events = [
            each["type"] for each in self._parser.initial_events if each["field"] == "reasoning_content"
        ]
        start, end = _mark(reasoning, "open"), _mark(reasoning, "close")
        is_open = bool(events) and events[-1] != "region_close"
        if "open_pattern" in content or (is_open and not end):
            raise KVPassError(
                "the model's response template has no fixed marks, so only --raw is constrained"
            )
        may_reason = end and (is_open or (start and not events))
        marks = (start or "", end or "") if may_reason else None
        return Frame(marks, is_open, before_content=_mark(content, "open") or "")

    def read(self, token: int) -> tuple[str, str]:
        """The content and the reasoning that it adds. What may be the start of a delimiter is held back."""
        piece, parts = self._decode_escaped(token), []
        while piece and self._content_parser is not None:  # by characters: content may start within a token
            parts.append(self._route(self._parser.feed(piece[0])))
            piece = piece[1:]
            if "content" in self._started:
                parts.append(self.finish(is_whole=False))
                self._parser, self._content_parser = self._content_parser, None
        parts.append(self._route(self._parser.feed(piece)))
        return "".join(content for content, _ in parts), "".join(reasoning for _, reasoning in parts)

    def finish(self, *, is_whole: bool) -> tuple[str, str]:
        """What was held back. Unless the answer `is_whole`, a call that is still open may lack arguments."""
        return self._route(self._parser.finalize()[1], is_whole=is_whole, is_closed=False)

    def take_calls(self) -> list[ToolCall]:
        found, self._found = self._found, []
        return found

    def _decode_escaped(self, token: int) -> str:
        """Puts `_BREAK` into a control token that is made of ordinary tokens, so that it delimits nothing."""
        piece = self._decode(token)
        if token in self._added:
            self._plain_tail = ""
            return piece
        start, text = len(self._plain_tail), self._plain_tail + piece
        ends = [match.end() for match in self._marks.finditer(text) if match.end() > start]
        for end in reversed(ends):
            text = text[: end - 1] + _BREAK + text[end - 1 :]
        self._plain_tail = text[-self._longest :]
        return text[start:]

    def _route(self, events: list[dict], is_whole: bool = True, is_closed: bool = True) -> tuple[str, str]:
        found = {"content": "", "reasoning_content": ""}
        for event in events:
            field, text = event["field"], event.get("text", "")
            if self._calls and (field, event["type"]) == ("call", "region_close"):
                field, text = "content", "".join(event["value"])
                if is_whole and (calls := self._calls.parse(text)):
                    self._found += map(_unescaped, calls)
                    self._started.discard(field)  # so that space between calls is no content
                    continue
                text += self._calls.closing * is_closed
            if field in found:
                text = self._specials.sub("", text).replace(_BREAK, "")
                is_kept = field in self._started or (self._keeps_spaces and field == "content")
                if text := text if is_kept else text.lstrip():
                    self._started.add(field)
                    found[field] += text
        return found["content"], found["reasoning_content"]


def _unescaped(call: ToolCall) -> ToolCall:
    return ToolCall(call.name, json.loads(json.dumps(call.arguments, ensure_ascii=False).replace(_BREAK, "")))
