"""Finds tool calls in an answer's text. What is not a whole, valid call stays text."""

import json
import re
from typing import Any

from kvpass.runtime.text.tools import ToolCall, Tools, call_from

_BARE_STARTS = ('{"name"', '{"type"')


class MarkedCalls:
    """For a model that writes calls between marks, which a field of a response template describes."""

    def __init__(self, field: dict[str, Any], tools: Tools) -> None:
        self._field, self._tools = field, tools
        marks = field.get("open", [])
        opening = field.get("open_pattern") or "|".join(
            map(re.escape, [marks] if isinstance(marks, str) else marks)
        )
        self.closing = close if isinstance(close := field.get("close"), str) else ""
        # While the answer streams, a call is only set aside: a parser would raise on one that is malformed.
        self.as_text = {key: field[key] for key in ("close", "close_pattern") if key in field} | {
            "open_pattern": f"(?P<opening>{opening})",
            "content_args": {"strip": False},
            "transform": ["{opening}", "{content}"],
        }

    def parse(self, text: str) -> list[ToolCall]:
        """The schemas give arguments their types, but the parser raises on one that is malformed."""
        return self._parse(text, self._tools.definitions) or self._parse(text, None)

    def _parse(self, text: str, tools: list[Any] | None) -> list[ToolCall]:
        from transformers.utils.chat_parsing import ResponseParser

        template = {"start_anchor": "\0", "fields": {"calls": self._field | {"repeats": False}}}
        try:
            parser = ResponseParser(template, prefix="", tools=tools)
            parser.feed(text)
            found = parser.finalize()[0]["calls"]
            return list(map(call_from, found if isinstance(found, list) else [found]))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return []


class BareCalls:
    """For a model whose call is its whole content, as a JSON object."""

    def __init__(self, tools: Tools) -> None:
        self._names = [each["name"] for each in tools.callable]
        self._held: str | None = ""  # None once the content is known to be no call

    def read(self, text: str) -> str:
        if self._held is None:
            return text
        self._held += text
        start = "".join(self._held[:64].split())
        if any(start.startswith(each) or each.startswith(start) for each in _BARE_STARTS):
            return ""
        text, self._held = self._held, None
        return text

    def finish(self) -> tuple[str, list[ToolCall]]:
        text, self._held = self._held or "", None
        try:
            value = json.loads(text)
            call = call_from(value)
        except (ValueError, RecursionError):
            return text, []
        is_call = call.name in self._names and value.keys() & {"arguments", "parameters", "function"}
        return ("", [call]) if is_call else (text, [])
