"""`kvpass generate --prompts FILE`: JSON Lines in, and JSON Lines out."""

import io
import json
import logging
import time
from typing import Any

from kvpass.cli.reporting import standard_input
from kvpass.cli.running import DECODING
from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.runtime.answer import Decoding
from kvpass.runtime.many_prompts import Job, run_jobs
from kvpass.runtime.model import Model

log = logging.getLogger(__name__)

_KEYS = ("prompt", "prompt_ids", "id", *DECODING)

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


def _job(model: Model, place: str, given: dict[str, Any], raw: bool) -> Job:
    prompt = given["prompt" if "prompt" in given else "prompt_ids"]
    try:
        ids, decoding = model._prompt_ids(prompt, raw), Decoding(**{name: given[name] for name in DECODING})
        return Job(model._new_answer(ids, decoding, is_chat=isinstance(prompt, str) and not raw))
    except KVPassError as error:
        raise KVPassError(f"{place}: {error}") from error


def _result(job: Job) -> dict[str, Any]:
    text, reasoning = (
        "".join(each.text for each in job.tokens),
        "".join(each.reasoning for each in job.tokens),
    )
    result = {"text": text, "token_ids": job.answer.ids, "finish": job.answer.finish}
    return result | {key: value for key, value in [("reasoning", reasoning), ("error", job.error)] if value}


def answer_requests(model: Model, requests: Requests, defaults: dict[str, Any], raw: bool) -> None:
    """Every line is checked before any runs."""
    jobs = {place: _job(model, place, defaults | _given(request), raw) for place, request in requests.items()}
    start = time.perf_counter()
    for request, job in zip(requests.values(), run_jobs(model, list(jobs.values())), strict=True):
        print(json.dumps(request | _result(job)), flush=True)
    count = sum(len(job.tokens) for job in jobs.values())
    at_once = min(len(jobs), model._interface.max_sequences)
    rate = count / (time.perf_counter() - start)
    log.info("%d tokens for %d prompts, %d at a time: %.1f a second", count, len(jobs), at_once, rate)
    if failed := [place for place, job in jobs.items() if job.error]:
        raise KVPassError(f"{len(failed)} of the prompts failed, first {failed[0]}: {jobs[failed[0]].error}")
    if cut := [place for place, job in jobs.items() if job.answer.finish == "context"]:
        raise KVPassError(
            f"the context of {model.context} tokens filled for {len(cut)} of the prompts, first at {cut[0]}; "
            + model._way_to_more_room
        )
