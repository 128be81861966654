"""Answer a prompt. A model is exported on first use, and found again by its hash."""

import argparse
import logging
import time
from pathlib import Path

import kvpass
from kvpass.artifact.manifest import MANIFEST_FILE
from kvpass.cli.export import add_export_options, export_keywords
from kvpass.errors import KVPassError

log = logging.getLogger(__name__)


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=int, metavar="N", help="for all devices together (default: the host's cores)"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL|DIR", help="a hub id, a model's folder or an artifact")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT")
    prompt.add_argument("--prompt-ids", type=int, nargs="+", metavar="ID", help="token ids in, token ids out")
    parser.add_argument("--raw", action="store_true", help="skip the chat template")
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N", help="default: 256")
    parser.add_argument(
        "--temperature", "--temp", type=float, default=0.0, metavar="T", help="default: 0, greedy"
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="sample among those that add up to P"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add_threads_argument(parser)
    add_export_options(parser)


def _artifact(arguments: argparse.Namespace) -> Path:
    folder, keywords = Path(arguments.model), export_keywords(arguments)
    if not (folder / MANIFEST_FILE).exists() or (folder / "config.json").exists():
        return kvpass.export_model(arguments.model, **keywords)
    if keywords:
        flag = "--" + next(iter(keywords)).replace("_", "-")
        raise KVPassError(f"{folder} is already compiled, so {flag} cannot apply; give the model instead")
    return folder


def run(arguments: argparse.Namespace) -> int:
    options = {
        name: getattr(arguments, name)
        for name in ("max_tokens", "temperature", "top_k", "top_p", "seed", "raw")
    }
    with kvpass.load(_artifact(arguments), threads=arguments.threads) as model:
        tokens = model.generate(arguments.prompt_ids or arguments.prompt, **options)
        times = [time.perf_counter()]
        try:
            for token in tokens:
                times.append(time.perf_counter())
                print(f"{token.id} " if arguments.prompt_ids else token.text, end="", flush=True)
        finally:
            print()
    if len(times) > 2:
        rate = (len(times) - 2) / (times[-1] - times[1])
        log.info(
            "%d tokens: the first after %.2f s, then %.1f a second", len(times) - 1, times[1] - times[0], rate
        )
    return 0
