"""What the commands that run a model share: finding its artifact, the sampling flags, and output."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

from kvpass.cli.export import export_keywords
from kvpass.cli.revision import add_revision_argument
from kvpass.exporter.find_artifact import find_artifact
from kvpass.runtime.generation import Token
from kvpass.runtime.model import Model

SAMPLING = ("temperature", "top_k", "top_p", "seed")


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
        "--threads", type=int, metavar="N", help="for all devices together (default: the host's cores)"
    )


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N", help="default: 256")
    parser.add_argument(
        "--temperature", "--temp", type=float, default=0.0, metavar="T", help="default: 0, greedy"
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="sample among those that add up to P"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")


def sampling_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in SAMPLING}


def hardware_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"threads": arguments.threads, "device": arguments.device}


def load_model(arguments: argparse.Namespace, *, expects_text: bool = True) -> Model:
    revision = {} if arguments.revision is None else {"revision": arguments.revision}
    folder = find_artifact(arguments.model, **revision, **export_keywords(arguments))
    return Model(folder, arguments.threads, arguments.device or [], expects_text)


def print_tokens(tokens: Iterator[Token], *, as_ids: bool = False) -> str:
    """Streams them to stdout, and gives a line of statistics."""
    start = first = last = time.perf_counter()
    count = 0
    try:
        for count, token in enumerate(tokens, 1):
            last = time.perf_counter()
            first = last if count == 1 else first
            print(f"{token.id} " if as_ids else token.text, end="", flush=True)
    except BaseException:
        print(end="\n" if count else "", flush=True)
        raise
    print(flush=True)
    if count < 2:
        return f"{count} token{'' if count else 's'}"
    rate = (count - 1) / (last - first)
    return f"{count} tokens: the first after {first - start:.2f} s, then {rate:.1f} a second"
