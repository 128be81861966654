"""What the commands that run a model share: finding its artifact, the sampling flags, and output."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from kvpass.cli.export import export_keywords
from kvpass.cli.model_source import add_revision_argument
from kvpass.exporter.find_artifact import find_artifact
from kvpass.runtime.answer import DEFAULT_MAX_TOKENS, Token
from kvpass.runtime.model import Model

DECODING = (
    *("max_tokens", "temperature", "top_k", "top_p", "seed"),
    *("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens", "generation_config"),
)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL|DIR", help="a hub id, a model's folder or an artifact")
    add_revision_argument(parser)


def add_hardware_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        action="append",
        metavar="URI",
        help="a GPU, such as cuda://0; once for each of the devices",
    )
    parser.add_argument(
        "--threads", type=int, metavar="N", help="for all devices together (default: the usable cores)"
    )


def _json_or_none(text: str) -> Any:
    try:
        return text if text == "none" else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError("it must be a JSON object, or none") from error


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-tokens", type=int, default=DEFAULT_MAX_TOKENS, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--temperature",
        "--temp",
        type=float,
        metavar="T",
        help="default: 0, greedy; 1 with --top-k or --top-p",
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample among those that add up to P")
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    group = parser.add_argument_group("in place of the checkpoint's generation config")
    group.add_argument("--repetition-penalty", type=float, metavar="X", help="1 is none")
    group.add_argument("--no-repeat-ngram-size", type=int, metavar="N", help="0 allows any repetition")
    group.add_argument("--min-new-tokens", type=int, metavar="N", help="no end token before that many")
    group.add_argument(
        "--generation-config", type=_json_or_none, metavar="JSON|none", help="other settings, or none of them"
    )


def decoding_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in DECODING}


def hardware_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"threads": arguments.threads, "device": arguments.device}


def load_model(arguments: argparse.Namespace, *, expects_text: bool = True) -> Model:
    revision = {} if arguments.revision is None else {"revision": arguments.revision}
    folder = find_artifact(arguments.model, **revision, **export_keywords(arguments))
    return Model(folder, arguments.threads, arguments.device or [], expects_text)


def print_tokens(tokens: Iterator[Token], *, as_ids: bool = False) -> str:
    """Streams them to stdout, and their reasoning to stderr. Gives a line of statistics."""
    start = first = last = time.perf_counter()
    count, is_reasoning = 0, False
    try:
        for count, token in enumerate(tokens, 1):
            last = time.perf_counter()
            first = last if count == 1 else first
            if token.reasoning or (is_reasoning and token.text):
                is_reasoning = not token.text
                print(token.reasoning, end="" if is_reasoning else "\n", file=sys.stderr, flush=True)
            print(f"{token.id} " if as_ids else token.text, end="", flush=True)
    except BaseException:
        print(end="\n" if count else "", flush=True)
        raise
    finally:
        print(end="\n" * is_reasoning, file=sys.stderr)
    print(flush=True)
    if count < 2:
        return f"{count} token{'' if count else 's'}"
    rate = (count - 1) / (last - first)
    return f"{count} tokens: the first after {first - start:.2f} s, then {rate:.1f} a second"
