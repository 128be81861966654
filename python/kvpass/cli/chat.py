"""Talk to a model, a line of input for each turn. Only each turn's new tokens are processed."""

import argparse
import logging
import sys
from collections.abc import Iterator
from typing import TextIO

import kvpass
from kvpass.cli.export import add_export_options
from kvpass.cli.reporting import standard_input
from kvpass.cli.running import (
    add_decoding_arguments,
    add_hardware_arguments,
    add_model_argument,
    add_sink_argument,
    decoding_keywords,
    finish_note,
    load_model,
    print_tokens,
)
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.chat import Chat
from kvpass.runtime.text.answer import Decoding

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    add_sink_argument(parser)
    add_decoding_arguments(parser)
    add_hardware_arguments(parser)
    add_export_options(parser)


def _turns(lines: TextIO) -> Iterator[str]:
    while True:
        if lines.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = lines.readline()
        except UnicodeDecodeError as error:
            raise kvpass.KVPassError(f"the input is not {error.encoding} text") from error
        if not line:
            return
        if text := line.removeprefix("\ufeff").strip():
            yield text


def run(arguments: argparse.Namespace) -> int:
    whole_number(arguments.max_tokens, "--max-tokens", 1)
    decoding, lines = Decoding(**decoding_keywords(arguments)), standard_input()
    with load_model(arguments) as model:
        chat = Chat(model, decoding, arguments.system, arguments.sink_tokens)
        for text in _turns(lines):
            statistics = print_tokens(chat.answer(text))
            log.info(
                "read %d new tokens; wrote %s%s", chat.new_tokens, statistics, finish_note(chat.finish_reason)
            )
    return 0
