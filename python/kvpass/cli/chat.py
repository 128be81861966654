"""Talk to a model. Only each turn's new tokens are processed, and Ctrl-C stops an answer."""

import argparse
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from kvpass.cli.decoding_flags import add_decoding_arguments, decoding_keywords
from kvpass.cli.export import add_export_options
from kvpass.cli.reporting import standard_input
from kvpass.cli.running import (
    add_hardware_arguments,
    add_model_argument,
    add_sink_argument,
    finish_note,
    load_model,
    print_tokens,
)
from kvpass.cli.turns import read_turns
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.chat import Chat
from kvpass.runtime.text.options import Decoding

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_sink_argument(parser)
    add_decoding_arguments(parser)
    add_hardware_arguments(parser)
    add_export_options(parser)


@contextmanager
def _stoppable(chat: Chat) -> Iterator[None]:
    """Ctrl-C ends the answer between two steps, which leaves the cache whole. A second one ends the chat."""

    def stop(*_: object) -> None:
        chat.stop()
        signal.signal(signal.SIGINT, usual)

    usual = signal.getsignal(signal.SIGINT)
    try:
        signal.signal(signal.SIGINT, stop)
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def run(arguments: argparse.Namespace) -> int:
    if arguments.max_tokens is not None:
        whole_number(arguments.max_tokens, "--max-tokens", 1)
    decoding, source = Decoding(**decoding_keywords(arguments)), standard_input()
    with load_model(arguments) as model:
        chat = Chat(model, decoding, arguments.system, arguments.sink_tokens, arguments.chat_template_kwargs)
        for text in read_turns(source):
            with _stoppable(chat):
                statistics = print_tokens(chat.answer(text))
            note = finish_note(chat.finish_reason, arguments.max_tokens)
            log.info("read %d new tokens; wrote %s%s", chat.new_tokens, statistics, note)
    return 0
