"""`kvpass generate --prompts FILE`: JSON Lines in, and JSON Lines out."""

import io
import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvpass.cli.reporting import standard_input
from kvpass.cli.running import DECODING, room_for
from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.generation import Generation
from kvpass.runtime.model import Model

log = logging.getLogger(__name__)

_KEYS = ("prompt", "prompt_ids", "id", "image", *DECODING)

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
        raise KVPassError(f"{unknown[0]!r:.40} is not one of {', '.join(_KEYS)}")
    given = _given(request)
    if ("prompt" in given) == ("prompt_ids" in given):
        raise KVPassError("it needs one of prompt and prompt_ids")
    if not isinstance(given.get("prompt", ""), str | list) or not isinstance(
        given.get("prompt_ids", []), list
    ):
        raise KVPassError("a prompt must be text or a list of token ids")
    return request


def read_requests(name: str) -> Requests:
    try:
        data = standard_input().buffer.read() if name == "-" else file_path(name, "--prompts").read_bytes()
        text = data.decode(json.detect_encoding(data))  # as `json.loads` does
    except OSError as error:
        raise KVPassError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise KVPassError(f"{name} is not UTF-8 text (at byte {error.start})") from error
    requests = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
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
    given = {"prompt" if key == "prompt_ids" else key: value for key, value in _given(request).items()}
    return defaults | {key: value for key, value in given.items() if key != "id"}


def context_for(requests: Requests, defaults: dict[str, Any], model: Model) -> int:
    context = 0
    for place, request in requests.items():
        given = _arguments(request, defaults)
        with _at(place):
            length = model.prompt_length(given["prompt"], given["raw"], given.get("image"))
            context = max(context, room_for(length, whole_number(given["max_tokens"], "--max-tokens", 0)))
    return context


def _result(answer: Generation) -> dict[str, Any]:
    tokens, error = [], None
    try:
        for token in answer:
            tokens.append(token)
    except KVPassError as failure:
        error = None if answer.finish_reason == "context" else str(failure)
    text, reasoning = "".join(each.text for each in tokens), "".join(each.reasoning for each in tokens)
    result = {"text": text, "token_ids": [each.id for each in tokens], "finish": answer.finish_reason}
    return result | {key: value for key, value in [("reasoning", reasoning), ("error", error)] if value}


def answer_requests(model: Model, requests: Requests, defaults: dict[str, Any]) -> None:
    """Every line is checked before any runs."""
    answers = {}
    for place, request in requests.items():
        with _at(place):
            answers[place] = model.generate(**_arguments(request, defaults))
    for answer in answers.values():
        answer.start()
    start, count = time.perf_counter(), 0
    errors: dict[str, str] = {}
    for place, answer in answers.items():
        result = _result(answer)
        print(json.dumps(requests[place] | result), flush=True)
        count += len(result["token_ids"])
        errors |= {place: result["error"]} if "error" in result else {}
    at_once, rate = min(len(answers), model.cache.slots), count / (time.perf_counter() - start)
    log.info("%d tokens for %d prompts, %d at a time: %.1f a second", count, len(answers), at_once, rate)
    if short := sum(answer.finish_reason == "length" for answer in answers.values()):
        log.info("%d of the answers were cut short by --max-tokens", short)
    for place, error in errors.items():
        raise KVPassError(f"{len(errors)} of the prompts failed, first {place}: {error}")
    if cut := [place for place, answer in answers.items() if answer.finish_reason == "context"]:
        full = (
            "the cache" if model.cache.capacity < model.context else f"the context of {model.context} tokens"
        )
        raise KVPassError(
            f"{full} filled for {len(cut)} of the prompts, first at {cut[0]}; {model.cache.way_to_more_room}"
        )
