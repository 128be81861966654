"""The tools that a caller offers, in OpenAI's form, and the calls that a model makes."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import json_text

MAX_TOOLS, MAX_TOOL_BYTES = 128, 2**18
_NAME = r"[\w.-]{1,128}"
# What comes before a call's name, before its arguments and after them, for a model with no marks for calls.
BARE_DELIMITERS = ['{"name": "', '", "arguments": ', "}"]
_STRING_OR_CONSTANT = r'"(?:[^"\\]|\\.)*"|Infinity|NaN'
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_json(self) -> str:
        """A number beyond a float's range is valid JSON, and Python's word for it is not."""
        text = json.dumps(self.arguments, ensure_ascii=False)
        return re.sub(
            _STRING_OR_CONSTANT, lambda match: "1e999" if match[0] == "Infinity" else match[0], text
        )


class Tools(NamedTuple):
    definitions: list[dict[str, Any]]  # as a chat template takes them
    callable: list[dict[str, Any]]  # the functions among them that the answer may call
    is_forced: bool
    is_parallel: bool

    @property
    def is_strict(self) -> bool:
        return any(each.get("strict") for each in self.callable)

    def schema_of(self, function: dict[str, Any]) -> dict[str, Any]:
        """Of its arguments. Unless the schema says otherwise, a call invents none."""
        if not self.is_forced and not function.get("strict"):
            return {"type": "object"}
        schema = function.get("parameters") or {"properties": {}}
        listed: Any = schema.get("properties")
        required = schema.get("required", [])
        is_closed = isinstance(listed, dict) and isinstance(required, list) and not _COMBINERS & schema.keys()
        if is_closed and all(str(each) in listed for each in required):
            schema = {"additionalProperties": False} | schema
        return schema | {"type": "object"}

    def as_instructions(self) -> str:
        """For a chat template that takes no tools."""
        functions = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in self.definitions)
        return (
            f"You can call these functions:\n{functions}\n"
            'To call one, answer only with {"name": NAME, "arguments": {...}} in JSON.'
        )


def _definition(tool: Any) -> dict[str, Any]:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise KVPassError('each of --tools must be {"type": "function", "function": {"name": ...}}')
    function = tool.get("function", tool)
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not re.fullmatch(_NAME, name, re.ASCII):
        raise KVPassError(f"a tool's name must be 1 to 128 letters, digits, _, . or -, not {name!r:.40}")
    if not isinstance(function.get("parameters"), dict | None):
        raise KVPassError(f"the parameters of the tool {name} must be a JSON schema")
    return tool if "function" in tool else {"type": "function", "function": tool}


def tools_of(tools: Any, choice: Any, is_parallel: bool) -> Tools | None:
    if not isinstance(tools, list | tuple | None) or len(tools or []) > MAX_TOOLS:
        raise KVPassError(f"--tools must be a list of at most {MAX_TOOLS} tools")
    definitions = list(map(_definition, json.loads(json_text(tools or [], "--tools", MAX_TOOL_BYTES))))
    functions = {each["function"]["name"]: each["function"] for each in definitions}
    if len(functions) < len(definitions):
        raise KVPassError("two of --tools have the same name")
    if choice in (None, "auto", "none"):
        usable = [] if choice == "none" else list(functions.values())
        return Tools(definitions, usable, False, is_parallel) if definitions else None
    if not definitions:
        raise KVPassError("--tool-choice needs --tools")
    if choice == "required":
        return Tools(definitions, list(functions.values()), True, False)
    named = choice.get("function") if isinstance(choice, Mapping) else {"name": choice}
    name = named.get("name") if isinstance(named, Mapping) else None
    if not isinstance(name, str) or name not in functions:
        raise KVPassError(
            f"--tool-choice must be auto, none, required or one of the tools, not {choice!r:.80}"
        )
    return Tools(definitions, [functions[name]], True, False)


def call_from(value: Any) -> ToolCall:
    """From what a parser made of the model's text. Raises ValueError if that is no call."""
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict):
        raise ValueError
    name, arguments = function.get("name"), function.get("arguments", function.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError
    if "NaN" in re.findall(_STRING_OR_CONSTANT, json.dumps(arguments)):
        raise ValueError
    return ToolCall(name, arguments)
