"""Finds how a model writes a tool call, for `TextSettings.tool_calls`."""

from types import SimpleNamespace
from typing import Any

from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser

from kvpass.frontend.response_templates import template_of_type

_NAME = r"(?P<name>[\w.-]+)"
_NAMED_JSON = {"content": "json", "transform": {"name": "{name}", "arguments": "{content}"}}
# transformers' own pattern strips all white space, and with it a line of code's indent.
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_HERMES = ['<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"]


def _field_of(template: Any) -> dict[str, Any]:
    return dict(template.get("fields", {}).get("tool_calls", {})) if isinstance(template, dict) else {}


def _of_transformers(model_type: str) -> dict[str, Any]:
    return _field_of(get_response_template(None, SimpleNamespace(model_type=model_type)))


def _by_marks() -> dict[tuple[str, ...], dict[str, Any]]:
    """The first whose marks a model all has. No grammar spells XML arguments, so those take JSON."""
    recipient = rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}.*?<\|message\|>"
    return {
        ("<|channel|>",): {  # gpt-oss names the function before the channel or after it
            "field": {"open_pattern": recipient, "close": ["<|call|>", "<|end|>"], **_NAMED_JSON},
            "delimiters": ["<|channel|>commentary to=functions.", " json<|message|>", ""],
            "ends": ["<|call|>"],
        },
        ("<|tool_call>",): {
            "field": _of_transformers("gemma4") | {"open_pattern": rf"<\|tool_call>call:{_NAME}"},
            "delimiters": ["<|tool_call>call:", "", "<tool_call|>"],
            "ends": ["<|tool_response>"],
        },
        ("<tool_call>", "<function="): {
            "field": _of_transformers("qwen3_5") | {"content_args": {"tag_pattern": _PARAMETER}},
            "delimiters": _HERMES,
            "constrained_field": _of_transformers("qwen3"),
        },
        ("<tool_call>", "<arg_key>"): {},  # GLM's, which only starts as the next does
        ("<tool_call>",): {"field": _of_transformers("qwen3"), "delimiters": _HERMES},
        ("[TOOL_CALLS]", "[ARGS]"): {
            "field": {
                "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
                "close_pattern": r"(?=\[TOOL_CALLS\])",
                **_NAMED_JSON,
            }
        },
        ("[TOOL_CALLS]",): {"field": {"open": "[TOOL_CALLS]", "content": "json"}},
        ('{"name": ',): {"field": {}},  # Llama 3's call is a bare JSON object
    }


def find_tool_format(tokenizer: Any, config: Any, chat_template: str, sample_prompt: str) -> dict[str, Any]:
    """Empty if it is not known."""
    formats = _by_marks()
    known = [each for marks, each in formats.items() if all(mark in chat_template for mark in marks)]
    if not known:
        added = tokenizer.added_tokens_encoder
        known = [each for marks, each in formats.items() if all(mark in added for mark in marks)]
    found = known[0] if known else {}
    if "delimiters" in found:
        found = {"constrained_field": found["field"]} | found
    field = _field_of(getattr(tokenizer, "response_template", None))
    if not field and not known:
        field = _field_of(template_of_type(tokenizer, config, sample_prompt))
    if not field.keys() & {"open", "open_pattern"}:
        return found
    ResponseParser({"start_anchor": "\0", "fields": {"calls": field}}, prefix="")  # refuses a damaged one now
    return found | {"field": field}
