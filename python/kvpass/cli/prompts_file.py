"""`kvpass generate --prompts FILE`: JSON Lines in, and JSON Lines out."""

import json
import logging
import re
import sys
import time
from typing import Any

from kvpass.cli.running import SAMPLING
from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.many_prompts import Job, run_jobs
from kvpass.runtime.model import Model
from kvpass.runtime.sampling import Sampler

log = logging.getLogger(__name__)

_KEYS = ("prompt", "prompt_ids", "id", "max_tokens", *SAMPLING)

Requests = dict[str, dict[str, Any]]  # by where each was read


def _request(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise KVPassError('it is not JSON; write {"prompt": "..."}') from error
    request = value if isinstance(value, dict) else {"prompt": value}
    if unknown := [key for key in request if key not in _KEYS]:
        raise KVPassError(f"{unknown[0]!r:.40} is not one of {', '.join(_KEYS)}")
    if ("prompt" in request) == ("prompt_ids" in request):
        raise KVPassError("it needs one of prompt and prompt_ids")
    if not isinstance(request.get("prompt", ""), str | list) or not isinstance(
        request.get("prompt_ids", []), list
    ):
        raise KVPassError("a prompt must be text or a list of token ids")
    return request


def read_requests(name: str) -> Requests:
    try:
        data = sys.stdin.buffer.read() if name == "-" else file_path(name, "--prompts").read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise KVPassError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise KVPassError(f"{name} is not UTF-8 text (at byte {error.start})") from error
    requests = {}
    # Not splitlines, which also cuts at characters that a JSON string may hold.
    for number, line in enumerate(re.split("(?:\r\n?|\n)\ufeff?", text), 1):
        try:
            if line.strip():
                requests[f"{name}:{number}"] = _request(line)
        except KVPassError as error:
            raise KVPassError(f"{name}:{number}: {error}") from error
    if not requests:
        raise KVPassError(f"{name} has no prompts")
    return requests


def _job(model: Model, place: str, request: dict[str, Any], raw: bool) -> Job:
    try:
        return Job(
            model._prompt_ids(request["prompt" if "prompt" in request else "prompt_ids"], raw),
            Sampler(**{name: request[name] for name in SAMPLING}),
            whole_number(request["max_tokens"], "--max-tokens", 0),
        )
    except KVPassError as error:
        raise KVPassError(f"{place}: {error}") from error


def answer_requests(model: Model, requests: Requests, defaults: dict[str, Any], raw: bool) -> None:
    """Every line is checked before any runs."""
    jobs = [_job(model, place, defaults | request, raw) for place, request in requests.items()]
    start = time.perf_counter()
    for request, job in zip(requests.values(), run_jobs(model, jobs), strict=True):
        answer = {"text": job.text(model), "token_ids": job.tokens, "finish": job.finish}
        print(json.dumps(request | answer), flush=True)
    count = sum(len(job.tokens) for job in jobs)
    at_once = min(len(jobs), model._interface.max_sequences)
    rate = count / (time.perf_counter() - start)
    log.info("%d tokens for %d prompts, %d at a time: %.1f a second", count, len(jobs), at_once, rate)
    if cut := [place for place, job in zip(requests, jobs, strict=True) if job.finish == "context"]:
        raise KVPassError(
            f"the context of {model.context} tokens filled for {len(cut)} of the prompts, first at {cut[0]}; "
            + model._way_to_more_room
        )
