"""Answer a prompt. A model is exported on first use, and found again by its hash."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import Any

from kvpass.cli.decoding_flags import (
    add_decoding_arguments,
    add_messages_argument,
    add_result_arguments,
    decoding_keywords,
)
from kvpass.cli.export import add_export_options
from kvpass.cli.prompts_file import answer_requests, context_for_all, read_requests
from kvpass.cli.reporting import read_text, standard_input
from kvpass.cli.results import print_results
from kvpass.cli.running import (
    add_drafting_arguments,
    add_hardware_arguments,
    add_model_argument,
    add_sink_argument,
    context_for,
    find_draft,
    finish_note,
    load_model,
    print_tokens,
)
from kvpass.errors import KVPassError
from kvpass.runtime.device.launcher import follow_unless_first
from kvpass.runtime.text.conversation import is_messages
from kvpass.runtime.text.options import Decoding

log = logging.getLogger(__name__)

_FOR_ONE_PROMPT = ("prompt_cache", "image")
_FOR_JSON = ("n", "logprobs", "prompt_logprobs", "tools")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT", help="- reads standard input")
    add_messages_argument(prompt)
    prompt.add_argument("--prompt-ids", type=int, nargs="+", metavar="ID", help="token ids in, token ids out")
    prompt.add_argument("--prompts", metavar="FILE", help="JSON Lines in and out, --max-sequences at a time")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="goes before the prompt; may be repeated"
    )
    parser.add_argument(
        "--raw", action="store_true", help="skip the chat template, and take control tokens as tokens"
    )
    add_decoding_arguments(parser)
    add_result_arguments(parser)
    add_drafting_arguments(parser)
    parser.add_argument("--prompt-cache", metavar="FILE", help="keeps the prompt's cache for later runs")
    add_sink_argument(parser)
    add_hardware_arguments(parser)
    add_export_options(parser)


def _keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of `Model.generate` that every prompt shares."""
    names = ("raw", "system", "chat_template_kwargs", "n", "prompt_lookup", "sink_tokens")
    return decoding_keywords(arguments) | {name: getattr(arguments, name) for name in names}


def _prompt_of(arguments: argparse.Namespace) -> Any:
    if arguments.prompt == "-":
        return read_text(standard_input().buffer.read(), "standard input")
    if arguments.prompt is not None or arguments.prompt_ids:
        return arguments.prompt_ids or arguments.prompt
    if not is_messages(arguments.messages):
        raise KVPassError("--messages must be a list, each with a role and a content")
    return arguments.messages


def _answer_one(arguments: argparse.Namespace) -> None:
    keywords = _keywords(arguments) | {name: getattr(arguments, name) for name in _FOR_ONE_PROMPT}
    keywords["prompt"] = _prompt_of(arguments)
    grows = partial(context_for, keywords=keywords) if arguments.sink_tokens is None else None
    with load_model(arguments, expects_text=not arguments.prompt_ids, needs=grows) as model:
        tokens = model.generate(draft=None if arguments.draft is None else find_draft(arguments), **keywords)
        if any(getattr(arguments, name) is not None for name in _FOR_JSON):
            answers = enumerate(tokens if isinstance(tokens, list) else [tokens])
            print_results(model, [(f"answer {index}", {"index": index}, each) for index, each in answers])
            return
        statistics = print_tokens(tokens, as_ids=bool(arguments.prompt_ids))
    log.info("%s%s", statistics, finish_note(tokens.finish_reason, arguments.max_tokens))
    if arguments.draft is not None or arguments.prompt_lookup:
        share = 100 * tokens.accepted / max(tokens.drafted, 1)
        log.info(
            "acceptance: %d of %d drafted tokens accepted (%.0f%%)", tokens.accepted, tokens.drafted, share
        )


def _answer_many(arguments: argparse.Namespace) -> None:
    if given := [name for name in _FOR_ONE_PROMPT if getattr(arguments, name)]:
        raise KVPassError(f"--{given[0].replace('_', '-')} is for one prompt, not for --prompts")
    requests = read_requests(arguments.prompts)
    defaults = _keywords(arguments)
    grows = partial(context_for_all, requests, defaults) if arguments.sink_tokens is None else None
    with load_model(arguments, needs=grows) as model:
        draft = (
            None if arguments.draft is None else model.load_draft(find_draft(arguments), model.cache.slots)
        )
        answer_requests(model, requests, defaults | {"draft": draft})


def run(arguments: argparse.Namespace) -> int:
    follow_unless_first(Path(arguments.model))
    Decoding(**decoding_keywords(arguments))  # refuses a bad flag before any export
    (_answer_one if arguments.prompts is None else _answer_many)(arguments)
    return 0
