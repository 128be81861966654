"""Finds the response template, in transformers' form, that tells an answer's reasoning from its content."""

import re
from typing import Any

from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser

_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_HEADER = r"(?:<\|start\|>[^<]*)?<\|channel\|>"


def _between(start: str, end: str) -> dict[str, Any]:
    return {
        # Of the prompt, only reasoning that the chat template itself has opened counts.
        "start_anchor_pattern": rf"\A.*?(?=(?:{re.escape(start)}\s*)?\Z)",
        "fields": {"reasoning_content": {"open": start, "close": end}, "content": {}},
    }


# By a mark of their format. transformers has none for these, or only for some models' names.
_BY_MARK = {
    "<|channel|>": {
        "start_anchor": "<|start|>assistant",
        "fields": {
            "reasoning_content": {"open_pattern": _HEADER + r"analysis.*?<\|message\|>", "close": "<|end|>"},
            "header": {"open_pattern": _HEADER, "close": "<|message|>"},
            "content": {"close": ["<|end|>", "<|return|>", "<|call|>"]},
        },
    },
    "<channel|>": {
        "start_anchor": ["<|turn>model\n", "<tool_response|>"],
        "fields": {
            "reasoning_content": {"open": "<|channel>thought\n", "close": "<channel|>"},
            "content": {},
        },
    },
    "</think>": _between("<think>", "</think>"),
    "[/THINK]": _between("[THINK]", "[/THINK]"),
    "</seed:think>": _between("<seed:think>", "</seed:think>"),
}


def _for_text(template: Any) -> dict[str, Any]:
    """Only its reasoning and content: unless tools are offered, whatever else it writes stays text."""
    fields = template.get("fields", {}) if isinstance(template, dict) else {}
    name = next((each for each in _REASONING_NAMES if each in fields), None)
    if name is None:
        return {}
    kept = {"reasoning_content": fields[name], "content": fields.get("content", {})}
    delimited = {name: {key: each[key] for key in _DELIMITERS if key in each} for name, each in kept.items()}
    return {key: value for key, value in template.items() if key.startswith("start_anchor")} | {
        "fields": delimited
    }


def template_of_type(tokenizer: Any, config: Any, sample_prompt: str) -> dict[str, Any]:
    """transformers' template for the model type, unless this is a tuned model with another chat format."""
    template = get_response_template(tokenizer, config) or {}
    anchors = template.get("start_anchor", "")
    fits = any(each in sample_prompt for each in ([anchors] if isinstance(anchors, str) else anchors))
    return template if fits else {}


def find_response_template(
    tokenizer: Any, config: Any, chat_template: str, sample_prompt: str
) -> dict[str, Any]:
    """Empty for a model that does not reason."""

    def is_known(mark: str) -> bool:
        return mark in chat_template or mark in tokenizer.added_tokens_encoder

    template = _for_text(getattr(tokenizer, "response_template", None))
    if not template and (of_type := _for_text(template_of_type(tokenizer, config, sample_prompt))):
        end = of_type["fields"]["reasoning_content"].get("close")
        template = of_type if isinstance(end, str) and is_known(end) else {}
    template = template or next((each for mark, each in _BY_MARK.items() if is_known(mark)), {})
    if template:
        ResponseParser(template, prefix="")  # refuses a damaged one now
    return template
