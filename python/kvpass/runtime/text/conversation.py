"""Checks a caller's messages, and brings them into the form that the model's chat template takes."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any, NamedTuple, Protocol

from kvpass.artifact.manifest_parts import TextSettings
from kvpass.errors import KVPassError
from kvpass.runtime.arguments import json_text
from kvpass.runtime.cache.history import common_length
from kvpass.runtime.text.tools import Tools

_MAX_KEYWORD_BYTES = 2**18
# A tokenizer that has its own code takes the keywords as arguments, and would run a `chat_template`.
_RESERVED_KEYWORDS = (
    *("messages", "conversation", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message"),
)
_SYSTEM = ("system", "developer")
_REASONING = ("reasoning_content", "reasoning", "thinking")
IMAGE = {"type": "image"}

Message = dict[str, Any]


class Templated(Protocol):
    """A tokenizer, with its chat template."""

    settings: TextSettings

    @property
    def takes_tools(self) -> bool: ...
    @property
    def needs_descriptions(self) -> bool: ...
    def template_mentions(self, word: str) -> bool: ...
    def render_chat(self, messages: list[Message], keywords: Mapping[str, Any] | None = None) -> str: ...
    def marked(self, value: Any, kept: Collection[int] = ()) -> Any: ...
    def encode_chat(
        self, messages: list[Message], keywords: Mapping[str, Any] | None = None
    ) -> list[int]: ...


class Conversation(NamedTuple):
    """Its texts are marked, so that what a user typed stays text. A content with images is in parts."""

    messages: list[Message]
    keywords: dict[str, Any]  # of the template
    images: list[Any]

    def encode(self, tokenizer: Templated) -> list[int]:
        return tokenizer.encode_chat(self.messages, self.keywords)

    def system_length(self, tokenizer: Templated) -> int:
        """How many tokens come before the first user's text, if there is a system message or a tool."""
        opening = [each for each in self.messages[:1] if each["role"] in _SYSTEM]
        if not opening and "tools" not in self.keywords:
            return 0
        chats = ([*opening, {"role": "user", "content": each}] for each in ("a", "1 b"))
        return common_length(*(tokenizer.encode_chat(each, self.keywords) for each in chats))


def is_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def template_keywords(tokenizer: Templated, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise KVPassError(f"--chat-template-kwargs must be a JSON object, not {given!r:.40}")
    keywords = json.loads(json_text(given or {}, "--chat-template-kwargs", _MAX_KEYWORD_BYTES))
    if taken := [
        name for name in keywords if name in _RESERVED_KEYWORDS or name in tokenizer.settings.special_tokens
    ]:
        raise KVPassError(f"--chat-template-kwargs cannot set {taken[0]}")
    return dict(tokenizer.marked(keywords))


def _part(part: Any, images: list[Any]) -> str | None:
    """Its text, or None for an image."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    if kind != "image" or part.get("image") is None:
        raise KVPassError(
            'a part of a content is {"type": "text", "text": ...} or {"type": "image", "image": ...}'
        )
    images.append(part["image"])
    return None


def _content(content: Any, images: list[Any]) -> Any:
    """Texts are joined first, or a control token could be put together from two."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise KVPassError(f"a message's content must be text or a list of parts, not {content!r:.40}")
    parts: list[dict[str, str]] = []
    for is_image, run in groupby([_part(each, images) for each in content], lambda each: each is None):
        texts = list(map(str, run))
        parts += [IMAGE] * len(texts) if is_image else [{"type": "text", "text": "\n".join(texts)}]
    return parts if IMAGE in parts else "".join(each["text"] for each in parts)


def _call(call: Any) -> dict[str, Any]:
    """OpenAI's clients send the arguments as JSON text, and templates take them as an object."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise KVPassError("each of a message's tool_calls needs a function with a name")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise KVPassError("the arguments of a message's tool call must be a JSON object")
    known = {"id": call["id"]} if call.get("id") is not None else {}
    return known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(given: Any, images: list[Any], tokenizer: Templated) -> Message:
    role = given.get("role") if isinstance(given, Mapping) else None
    if not isinstance(role, str) or not re.fullmatch(r"\w{1,32}", role):
        raise KVPassError("give text, or a list of messages that each have a role and a content")
    message = {key: value for key, value in given.items() if value is not None and key not in _REASONING}
    if not isinstance(calls := message.pop("tool_calls", []), list | tuple):
        raise KVPassError("a message's tool_calls must be a list")
    calls = list(map(_call, calls))
    content = _content(message.get("content", "" if role == "assistant" else None), images)
    reasoning = next((given[key] for key in _REASONING if given.get(key)), None)
    if not isinstance(reasoning, str | None):
        raise KVPassError("a message's reasoning must be text")
    if role == "developer" and not tokenizer.template_mentions("developer"):
        role = "system"
    if calls and not tokenizer.template_mentions("tool_calls"):  # it would leave them out
        lines = [json_text(each["function"], "a tool call") for each in calls]
        content, calls = _prefixed("\n".join(lines), content, after=True), []
    if role == "tool" and not any(map(tokenizer.template_mentions, ("tool", "ipython"))):
        role, content = "user", _prefixed("The function returned:", content)
    message |= {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})
    if reasoning:  # templates know it by either name; gpt-oss's refuses it beside both a content and calls
        message |= {"reasoning_content": reasoning} | ({} if calls and content else {"thinking": reasoning})
    return message


def _prefixed(text: str, content: Any, *, after: bool = False) -> Any:
    """The content, with a line of text before it or `after` it."""
    if not isinstance(content, str):
        raise KVPassError("with this chat template, a message about tools cannot have an image")
    return "\n".join(filter(None, [content, text] if after else [text, content]))


def _left_out(tokenizer: Templated, messages: list[Message], keywords: Mapping[str, Any]) -> str | None:
    """What the template would pass over: some know only one system message, or one call in a message."""
    watched: dict[str, str] = {}  # by the word that stands for each

    def word_for(what: str) -> str:
        watched[word := f"kvpass{len(watched)}x"] = what
        return word

    def probe(at: int, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if role not in ("user", "assistant", "tool") and (at or role not in _SYSTEM):
            content = word_for(f"messages[{at}], whose role is {role}")
        made = message | {"content": content if isinstance(content, str) else "a"}
        if len(calls := message.get("tool_calls", [])) > 1:
            last = calls[-1]["function"] | {"name": word_for(f"the later tool calls of messages[{at}]")}
            made["tool_calls"] = [*calls[:-1], calls[-1] | {"function": last}]
        return made

    probes = [probe(*each) for each in enumerate(messages)]
    shown = set(re.findall(r"kvpass\d+x", tokenizer.render_chat(probes, keywords))) if watched else set()
    return next((what for word, what in watched.items() if word not in shown), None)


def _with_one_opening(tokenizer: Templated, messages: list[Message]) -> list[Message]:
    """Joins the system messages at the start, for a template that takes only one."""
    opening = list(takewhile(lambda each: each["role"] in _SYSTEM, messages))
    if len(opening) < 2 or not all(isinstance(each["content"], str) for each in opening):
        return messages
    with suppress(KVPassError):
        if not _left_out(tokenizer, [*opening[:2], {"role": "user", "content": "a"}], {}):
            return messages
    joined = "\n\n".join(each["content"] for each in opening)
    return [opening[0] | {"content": joined}, *messages[len(opening) :]]


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    return tool | {"function": tool["function"] | {"description": tool["function"].get("description") or ""}}


def conversation_of(
    tokenizer: Templated,
    given: Collection[Any],
    system: Any = None,
    tools: Tools | None = None,
    keywords: Any = None,
    kept: Collection[int] = (),
) -> Conversation:
    """The control tokens with the ids in `kept` stay tokens."""
    images: list[Any] = []
    messages = [_message(each, images, tokenizer) for each in given]
    has_system = any(each["role"] in _SYSTEM for each in messages[:1])
    if system is not None:
        if not isinstance(system, str) or has_system:
            raise KVPassError("--system must be text, and the messages must then have no system message")
        messages.insert(0, {"role": "system", "content": system})
    messages, keywords = _with_one_opening(tokenizer, messages), template_keywords(tokenizer, keywords)
    if tools and tokenizer.takes_tools:
        shown = (
            list(map(_described, tools.definitions)) if tokenizer.needs_descriptions else tools.definitions
        )
        keywords["tools"] = tokenizer.marked(shown)
    elif tools and tools.callable:  # in the first message, as not every template takes a system message
        first, text = messages[0]["content"], tools.as_instructions() + "\n"
        messages[0]["content"] = (
            _prefixed(text, first) if isinstance(first, str) else [{"type": "text", "text": text}, *first]
        )
    marked = [
        new | {"role": old["role"]}
        for old, new in zip(messages, tokenizer.marked(messages, kept), strict=True)
    ]
    if what := _left_out(tokenizer, marked, keywords):
        raise KVPassError(f"the chat template would leave out {what}")
    return Conversation(marked, keywords, images)
