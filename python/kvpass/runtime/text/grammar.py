"""The grammar of a whole answer, for llguidance: any reasoning, and then the content or tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvpass.errors import KVPassError, one_line
from kvpass.runtime.arguments import json_text
from kvpass.runtime.text.control_tokens import any_of
from kvpass.runtime.text.tools import BARE_DELIMITERS, Tools

MAX_GRAMMAR_BYTES = 2**16
# Given any amount of white space, a small model may write nothing else.
_JSON_OPTIONS = {"whitespace_pattern": r"[ ]|\n[ \t]{0,20}", "lenient": False, "coerce_one_of": False}


class Format(NamedTuple):
    """What the content must be."""

    grammar: dict[str, Any]
    is_json: bool


class Frame(NamedTuple):
    """What a model writes around its content, from where the prompt ends."""

    reasoning: tuple[str, str] | None = None  # the marks that open and close it, if it may come
    is_reasoning: bool = False  # the prompt has opened it
    after_reasoning: str = ""
    before_content: str = ""


def _json_grammar(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"json_schema": {**schema, "x-guidance": _JSON_OPTIONS}}


def format_of(json_schema: Any, regex: Any, grammar: Any) -> Format | None:
    given = {"--json-schema": json_schema, "--regex": regex, "--grammar": grammar}
    flags = [flag for flag, value in given.items() if value is not None]
    if not flags:
        return None
    if len(flags) > 1:
        raise KVPassError(f"{flags[0]} and {flags[1]} each say what the answer must be; choose one")
    text = json_text(given[flags[0]], flags[0], MAX_GRAMMAR_BYTES)
    if json_schema is not None:
        if not isinstance(json_schema, Mapping):
            raise KVPassError(f"--json-schema must be a JSON object, not {json_schema!r:.40}")
        return Format(_json_grammar(json.loads(text)), True)
    if not isinstance(given[flags[0]], str):
        raise KVPassError(f"{flags[0]} must be text, not {given[flags[0]]!r:.40}")
    from llguidance import regex_to_lark  # here, as only a constraint needs it
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        lark = any_to_lark(grammar) if regex is None else f"start: /{regex_to_lark(regex, 'dw')}/"
    except Exception as error:  # it raises the bare class
        raise KVPassError(f"--grammar is neither Lark nor GBNF: {one_line(error)}") from error
    return Format({"lark_grammar": lark}, False)


class _Rules:
    def __init__(self, marks: Mapping[str, int]) -> None:
        self._marks, self._any_mark = marks, re.compile(f"({any_of(marks).pattern})")
        # The model chooses the tokens of forced text too, as a tokenizer may normalise that text.
        self.lines = ['%llguidance {"no_forcing": true}', "TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/"]
        self.inner: list[dict[str, Any]] = []

    def pieces(self, text: str) -> list[str]:
        return list(filter(None, self._any_mark.split(text)))

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._marks[each]}]>" if each in self._marks else json.dumps(each, ensure_ascii=False)
            for each in self.pieces(text)
        )

    def nested(self, grammar: dict[str, Any]) -> str:
        self.inner.append({"name": f"inner{len(self.inner)}", **grammar})
        return f"@{self.inner[-1]['name']}"

    def text_until(self, mark: str) -> str:
        first, *rest = self.pieces(mark)
        if first in self._marks:
            return f"TEXT {self.literal(mark)}"
        self.lines.append(f"until[suffix={self.literal(first)}]: TEXT")
        return f"until {self.literal(''.join(rest))}"

    def text_without_calls(self, delimiters: list[str]) -> str:
        if delimiters == BARE_DELIMITERS:
            return r"/\s*[^\s{](?s:.*)/"
        if (first := self.pieces(delimiters[0])[0]) in self._marks:
            return "TEXT"
        self.lines.append(f"PLAIN: TEXT & ~(TEXT {self.literal(first.split()[0])} TEXT)")
        return "PLAIN"


def grammar_of(
    frame: Frame, content: Format | None, tools: Tools | None, delimiters: list[str], marks: Mapping[str, int]
) -> str:
    """`delimiters` come before a call's name, before its arguments, and after them."""
    rules, choices = _Rules(marks), []
    is_forced, opening = tools is not None and tools.is_forced, rules.literal(frame.before_content)
    if tools is not None:
        before, between, after = delimiters
        calls = [
            f"{rules.literal(before + each['name'] + between)} "
            f"{rules.nested(_json_grammar(tools.schema_of(each)))} {rules.literal(after)}"
            for each in tools.callable
        ]
        rules.lines.append(f"call: {' | '.join(calls)}")
        may_repeat = tools.is_parallel and after and delimiters != BARE_DELIMITERS
        rules.lines.append("calls: call (SPACE? call)*" if may_repeat else "calls: call")
        choices.append(f"{opening} calls" if delimiters == BARE_DELIMITERS else "calls")
    if content is not None and not is_forced:
        choices.append(f"{opening} {rules.nested(content.grammar)}")
    elif not is_forced:
        text = rules.text_without_calls(delimiters)
        choices.append(f"{opening} {text}" + " calls?" * (text == "TEXT" and not opening))
    thought = ""
    if frame.reasoning:
        start, end = frame.reasoning
        # Space before a regex's or a grammar's text could not be told from its own.
        gap = rules.literal(frame.after_reasoning) or ("SPACE?" if content is None or content.is_json else "")
        thought = f"{rules.text_until(end)} {gap}"
        thought = thought if frame.is_reasoning else f"({rules.literal(start)} {thought})?"
    lark = "\n".join([f"start: {thought} ({' | '.join(choices)})", *rules.lines])
    return json.dumps({"grammars": [{"lark_grammar": lark}, *rules.inner]})
