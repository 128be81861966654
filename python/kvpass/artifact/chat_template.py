"""Runs a model's chat template, which is untrusted code, in a sandbox and with a time limit."""

import json
import re
import sys
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from types import FrameType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from kvpass.errors import KVPassError, one_line

MAX_SECONDS = 5.0  # of this thread's CPU time; real templates take milliseconds
_MAX_ADDED_CHARACTERS = 2**20
_MAX_BITS = 4096
# What `tojson` escapes. Lone surrogates are left out, as they mark the control tokens that a user typed.
_BEYOND_ASCII = re.compile("[^\x00-\x7e\ud800-\udfff]+")


class _GenerationBlock(Extension):
    """`{% generation %}` marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """As in transformers: with a name like `__html__`, a template could have Python call what it stores."""

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **keywords).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Bounds `*` and `**`: one could take hours or gigabytes, and the time limit acts only between lines."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            is_huge = bits > _MAX_BITS
        else:
            is_huge = any(
                isinstance(items, Sized)
                and isinstance(count, int)
                and len(items) * count > _MAX_ADDED_CHARACTERS
                for items, count in ((left, right), (right, left))
            )
        if is_huge:
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    return _BEYOND_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text) if ensure_ascii else text


class _Dict:
    """Stands in for `dict`, through whose class a template could reach other classes."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> dict[Any, Any]:
        return dict(*arguments, **keywords)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    """With the settings and helpers that transformers gives chat templates."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
    )
    environment.filters["tojson"] = _to_json
    helpers = {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "namespace": _Namespace,
        "dict": _Dict(),
    }
    return environment.from_string(template, helpers)


@contextmanager
def _refusing_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is a program, and may fail in any way
        raise KVPassError(f"the chat template failed ({one_line(error)}); --raw skips it") from error


def literal_text(template: str) -> str:
    """The template's literal text and string constants."""
    with _refusing_failures():
        tree = _compile(template).environment.parse(template)
    literals = [node.data for node in tree.find_all(nodes.TemplateData)]
    return "\0".join(
        literals + [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    )


@contextmanager
def template_time_limit() -> Iterator[None]:
    """Checks the time before each line of a template that this thread runs."""
    deadline, outer = time.thread_time() + MAX_SECONDS, sys.gettrace()

    def watch(frame: FrameType, event: str, argument: Any) -> Any:
        if "__jinja_template__" not in frame.f_globals:
            return None
        if time.thread_time() > deadline:
            raise SecurityError(f"it runs for more than {MAX_SECONDS:g} s")
        return watch

    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(outer)


def render_chat(template: str, messages: list[dict[str, Any]], keywords: dict[str, Any]) -> str:
    values = {
        "tools": None,
        "documents": None,
        **keywords,
        "messages": messages,
        "add_generation_prompt": True,
    }
    with _refusing_failures():
        compiled = _compile(template)
        with template_time_limit():
            text = compiled.render(values)
        if len(text) > _MAX_ADDED_CHARACTERS + 4 * len(str(values)):
            raise SecurityError(f"it writes {len(text):,} characters")
    return text
