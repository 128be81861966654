"""What the commands that run a model share: finding its artifact, the sampling flags, and output."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvpass.artifact.manifest import is_artifact
from kvpass.cli.export import export_keywords
from kvpass.cli.model_source import add_revision_argument
from kvpass.exporter.find_artifact import find_artifact, find_artifact_for, needs_export
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.model import Model
from kvpass.runtime.text.tools import tools_of
from kvpass.runtime.text.transcript import Token
from kvpass.sizes import parse_size

_SIZES = ("context", "max_sequences", "cache_memory")
_ROOM_FOR_AN_ANSWER, _ENOUGH_ROOM = 4096, 1024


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
    parser.add_argument(
        "--cache-memory", metavar="SIZE", help="of each device, such as 2GiB (default: for full sequences)"
    )


def add_size_arguments(parser: argparse.ArgumentParser) -> None:
    """For commands that take only an artifact; the others have them among the placement's."""
    parser.add_argument(
        "--context", type=int, metavar="N", help="tokens per sequence (default: the export's)"
    )
    parser.add_argument("--max-sequences", type=int, metavar="S", help="held at once (default: the export's)")


def add_drafting_arguments(parser: argparse.ArgumentParser) -> None:
    drafting = parser.add_mutually_exclusive_group()
    drafting.add_argument("--draft", metavar="MODEL|DIR", help="a smaller model that guesses ahead")
    drafting.add_argument("--prompt-lookup", action="store_true", help="guess ahead from the text so far")


def add_sink_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sink-tokens",
        type=int,
        metavar="N",
        help="when the context is full, keep the first N and the latest",
    )


def hardware_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of `kvpass.load`."""
    return {name: getattr(arguments, name) for name in ("threads", "device", *_SIZES)}


def find_draft(arguments: argparse.Namespace) -> Path:
    is_trusted_model = arguments.trust_remote_code and not is_artifact(Path(arguments.draft))
    return find_artifact(arguments.draft, **({"trust_remote_code": True} if is_trusted_model else {}))


def find_model(arguments: argparse.Namespace) -> Path:
    revision = {} if arguments.revision is None else {"revision": arguments.revision}
    options = {name: value for name, value in export_keywords(arguments).items() if name not in _SIZES}
    if arguments.max_sequences is not None:  # bad sizes are refused before any export
        whole_number(arguments.max_sequences, "--max-sequences", 1)
    if arguments.cache_memory is not None:
        parse_size(arguments.cache_memory, "--cache-memory")
    return find_artifact_for(arguments.model, arguments.context, **revision, **options)


def load_model(
    arguments: argparse.Namespace,
    *,
    folder: Path | None = None,
    expects_text: bool = True,
    needs: Callable[[Model], int] | None = None,
) -> Model:
    """Without --context, a MODEL's grows to what the command `needs`, as far as the model allows."""
    found = folder or find_model(arguments)

    def load(context: int | None) -> Model:
        sizes = (context, arguments.max_sequences, arguments.cache_memory)
        return Model(found, arguments.threads, arguments.device or [], *sizes, expects_text)

    model = load(arguments.context)
    if needs is None or arguments.context is not None or not needs_export(arguments.model):
        return model
    context = min(needs(model), model.manifest.interface.longest_context)
    if context <= model.context:
        return model
    model.close()
    return load(context)


def context_for(model: Model, keywords: dict[str, Any]) -> int:
    """For the prompt and the answer of these keywords of `generate`. A huge --max-tokens reserves little."""
    tools = tools_of(keywords["tools"], keywords["tool_choice"], True)
    settings = {name: keywords.get(name) for name in ("raw", "image", "system", "chat_template_kwargs")}
    length, most = model.prompt_length(keywords["prompt"], tools=tools, **settings), keywords["max_tokens"]
    if most is None:  # the usual prompt is not worth a second load
        return length + (_ROOM_FOR_AN_ANSWER if length + _ENOUGH_ROOM > model.context else 0)
    return length + min(whole_number(most, "--max-tokens", 0), _ROOM_FOR_AN_ANSWER)


def finish_note(reason: str | None, max_tokens: int | None) -> str:
    if reason == "length":
        return f"; cut short by {'the context' if max_tokens is None else '--max-tokens'}"
    return "; stopped" if reason == "cancelled" else ""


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
