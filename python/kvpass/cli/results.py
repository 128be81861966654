"""Answers as JSON Lines."""

import json
import logging
import time
from typing import Any

from kvpass.errors import KVPassError
from kvpass.runtime.generation import Generation
from kvpass.runtime.model import Model

log = logging.getLogger(__name__)

_SCORES = ("logprobs", "prompt_logprobs")

Asked = tuple[
    str, dict[str, Any], Generation
]  # where it was asked for, the keys that its line repeats, the answer


def _logprobs(scored: list[Any]) -> list[dict[str, Any]]:
    return [{"logprob": each.logprob, "top_logprobs": each.top_logprobs} for each in scored]


def _result(answer: Generation) -> dict[str, Any]:
    """Reads it to its end."""
    tokens, error = [], None
    try:
        for token in answer:
            tokens.append(token)
    except KVPassError as failure:
        error = None if answer.finish_reason == "context" else str(failure)
    text, reasoning = "".join(each.text for each in tokens), "".join(each.reasoning for each in tokens)
    result = {"text": text, "token_ids": [each.id for each in tokens], "finish": answer.finish_reason}
    others = {
        "reasoning": reasoning,
        "tool_calls": [each._asdict() for each in answer.tool_calls],
        "logprobs": _logprobs([each for each in tokens if each.logprob is not None]),
        "prompt_logprobs": _logprobs(answer.prompt_logprobs),
        "error": error,
    }
    return result | {key: value for key, value in others.items() if value}


def print_results(model: Model, answers: list[Asked]) -> None:
    for _, _, answer in answers:
        answer.start()
    start, count = time.perf_counter(), 0
    errors = []
    for place, keys, answer in answers:
        result = _result(answer)
        # A line asks for these by the same keys, with a number.
        unscored: dict[str, Any] = {key: [] for key in _SCORES if keys.get(key) is not None}
        print(json.dumps(keys | unscored | result), flush=True)
        count += len(result["token_ids"])
        errors += [f"{place}: {result['error']}"] if "error" in result else []
    at_once, rate = min(len(answers), model.cache.slots), count / (time.perf_counter() - start)
    log.info("%d tokens for %d prompts, %d at a time: %.1f a second", count, len(answers), at_once, rate)
    if short := sum(answer.finish_reason == "length" for _, _, answer in answers):
        log.info("%d of the answers were cut short by --max-tokens or the context", short)
    if errors:
        raise KVPassError(f"{len(errors)} of the prompts failed, first {errors[0]}")
    if cut := [place for place, _, answer in answers if answer.finish_reason == "context"]:
        full = (
            "the cache" if model.cache.capacity < model.context else f"the context of {model.context} tokens"
        )
        raise KVPassError(
            f"{full} filled for {len(cut)} of the prompts, first at {cut[0]}; {model.cache.way_to_more_room}"
        )
