"""Reads a chat's turns: from a terminal with line editing, and otherwise a line for each."""

import sys
from collections.abc import Iterator
from typing import TextIO

from kvpass.errors import KVPassError


def _lines(source: TextIO) -> Iterator[str]:
    try:
        yield from iter(source.readline, "")
    except UnicodeDecodeError as error:
        raise KVPassError(f"the input is not {error.encoding} text") from error


def _edited() -> Iterator[str]:
    """A paste stays one turn, as the terminal brackets it. The history is kept only in memory."""
    from prompt_toolkit import PromptSession  # here, as a pipe needs none of it
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # as in a shell, it only drops the line
            print("(Ctrl-D ends the chat)", file=sys.stderr)
        except EOFError:
            return


def read_turns(source: TextIO) -> Iterator[str]:
    for text in _edited() if source.isatty() else _lines(source):
        if turn := text.removeprefix("\ufeff").strip():
            yield turn
