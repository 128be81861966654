"""Answer a prompt. A model is exported on first use, and found again by its hash."""

import argparse
import logging
from functools import partial
from pathlib import Path

from kvpass.artifact.manifest import is_artifact
from kvpass.cli.export import add_export_options
from kvpass.cli.prompts_file import answer_requests, context_for, read_requests
from kvpass.cli.running import (
    add_decoding_arguments,
    add_hardware_arguments,
    add_model_argument,
    add_sink_argument,
    decoding_keywords,
    finish_note,
    load_model,
    print_tokens,
    room_for,
)
from kvpass.errors import KVPassError
from kvpass.exporter.find_artifact import find_artifact
from kvpass.runtime.model import Model
from kvpass.runtime.text.answer import Decoding

log = logging.getLogger(__name__)

_FOR_ONE_PROMPT = ("prompt_cache", "image")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT")
    prompt.add_argument("--prompt-ids", type=int, nargs="+", metavar="ID", help="token ids in, token ids out")
    prompt.add_argument("--prompts", metavar="FILE", help="JSON Lines in and out, --max-sequences at a time")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="goes before the prompt; may be repeated"
    )
    parser.add_argument(
        "--raw", action="store_true", help="skip the chat template, and take control marks as tokens"
    )
    add_decoding_arguments(parser)
    drafting = parser.add_mutually_exclusive_group()
    drafting.add_argument("--draft", metavar="MODEL|DIR", help="a smaller model that guesses ahead")
    drafting.add_argument("--prompt-lookup", action="store_true", help="guess ahead from the text so far")
    parser.add_argument("--prompt-cache", metavar="FILE", help="keeps the prompt's cache for later runs")
    add_sink_argument(parser)
    add_hardware_arguments(parser)
    add_export_options(parser)


def _draft_of(arguments: argparse.Namespace) -> Path:
    is_trusted_model = arguments.trust_remote_code and not is_artifact(Path(arguments.draft))
    return find_artifact(arguments.draft, **({"trust_remote_code": True} if is_trusted_model else {}))


def _answer_one(arguments: argparse.Namespace) -> None:
    prompt = arguments.prompt_ids or arguments.prompt

    def needs(model: Model) -> int:
        return room_for(model.prompt_length(prompt, arguments.raw, arguments.image), arguments.max_tokens)

    grows = needs if arguments.sink_tokens is None else None
    with load_model(arguments, expects_text=not arguments.prompt_ids, needs=grows) as model:
        tokens = model.generate(
            prompt,
            sink_tokens=arguments.sink_tokens,
            raw=arguments.raw,
            draft=None if arguments.draft is None else _draft_of(arguments),
            prompt_lookup=arguments.prompt_lookup,
            prompt_cache=arguments.prompt_cache,
            image=arguments.image,
            **decoding_keywords(arguments),
        )
        statistics = print_tokens(tokens, as_ids=bool(arguments.prompt_ids))
    log.info("%s%s", statistics, finish_note(tokens.finish_reason))
    if arguments.draft is not None or arguments.prompt_lookup:
        share = 100 * tokens.accepted / max(tokens.drafted, 1)
        log.info(
            "acceptance: %d of %d drafted tokens accepted (%.0f%%)", tokens.accepted, tokens.drafted, share
        )


def _answer_many(arguments: argparse.Namespace) -> None:
    if given := [name for name in _FOR_ONE_PROMPT if getattr(arguments, name)]:
        raise KVPassError(f"--{given[0].replace('_', '-')} is for one prompt, not for --prompts")
    requests = read_requests(arguments.prompts)
    defaults = decoding_keywords(arguments) | {"raw": arguments.raw}
    grows = partial(context_for, requests, defaults) if arguments.sink_tokens is None else None
    with load_model(arguments, needs=grows) as model:
        draft = (
            None if arguments.draft is None else model.load_beside(_draft_of(arguments), model.cache.slots)
        )
        shared = {
            "draft": draft,
            "prompt_lookup": arguments.prompt_lookup,
            "sink_tokens": arguments.sink_tokens,
        }
        answer_requests(model, requests, defaults | shared)


def run(arguments: argparse.Namespace) -> int:
    Decoding(**decoding_keywords(arguments))  # refuses a bad flag before any export
    (_answer_one if arguments.prompts is None else _answer_many)(arguments)
    return 0
