"""`kvpass generate --prompts FILE`: JSON Lines in, and JSON Lines out."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvpass.cli.reporting import read_text, standard_input
from kvpass.cli.results import Asked, print_results
from kvpass.cli.running import context_for
from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.runtime.model import Model
from kvpass.runtime.text.conversation import is_messages
from kvpass.runtime.text.options import OPTIONS

_PROMPTS = ("prompt", "prompt_ids", "messages")
_KEYS = (*_PROMPTS, "id", "image", "system", "chat_template_kwargs", "n", "cache_salt", *OPTIONS)

Requests = dict[str, dict[str, Any]]  # by where each was read


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return [int(each) if isinstance(each, float) and each.is_integer() else each for each in value]
    return _whole([value])[0]


def _given(request: dict[str, Any]) -> dict[str, Any]:
    """A table's writer, such as pandas, puts null in an empty cell, and then 3.0 for 3 in that column."""
    return {key: _whole(value) for key, value in request.items() if value is not None}


def _request(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line.encode())  # as bytes, a line of joined files may have its own BOM
    except (ValueError, RecursionError) as error:
        raise KVPassError('it is not JSON; write {"prompt": "..."}') from error
    request = value if isinstance(value, dict) else {"prompt": value}
    if unknown := [key for key in request if key not in _KEYS]:
        raise KVPassError(f"{unknown[0]!r:.40} is not one of {', '.join(_KEYS[:5])} or generate's options")
    given = _given(request)
    if sum(key in given for key in _PROMPTS) != 1:
        raise KVPassError("it needs one of prompt, prompt_ids and messages")
    if not isinstance(given.get("prompt", ""), str | list) or not isinstance(
        given.get("prompt_ids", []), list
    ):
        raise KVPassError("a prompt must be text or a list of token ids")
    if "messages" in given and not is_messages(given["messages"]):
        raise KVPassError("messages must be a list, each with a role and a content")
    return request


def read_requests(name: str) -> Requests:
    try:
        data = standard_input().buffer.read() if name == "-" else file_path(name, "--prompts").read_bytes()
    except OSError as error:
        raise KVPassError(f"cannot read {name}: {error.strerror}") from error
    requests = {}
    for number, line in enumerate(io.StringIO(read_text(data, name), newline=None), 1):
        try:
            if line.strip():
                requests[f"{name}:{number}"] = _request(line)
        except KVPassError as error:
            raise KVPassError(f"{name}:{number}: {error}") from error
    if not requests:
        raise KVPassError(f"{name} has no prompts")
    return requests


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except KVPassError as error:
        raise KVPassError(f"{place}: {error}") from error


def _arguments(request: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Of `Model.generate`."""
    given = {"prompt" if key in _PROMPTS else key: value for key, value in _given(request).items()}
    return defaults | {key: value for key, value in given.items() if key != "id"}


def context_for_all(requests: Requests, defaults: dict[str, Any], model: Model) -> int:
    context = 0
    for place, request in requests.items():
        with _at(place):
            context = max(context, context_for(model, _arguments(request, defaults)))
    return context


def answer_requests(model: Model, requests: Requests, defaults: dict[str, Any]) -> None:
    """Every line is checked before any runs."""
    answers: list[Asked] = []
    for place, request in requests.items():
        with _at(place):
            made = model.generate(**_arguments(request, defaults))
        if isinstance(made, list):
            answers += [(place, request | {"index": index}, each) for index, each in enumerate(made)]
        else:
            answers.append((place, request, made))
    print_results(model, answers)
