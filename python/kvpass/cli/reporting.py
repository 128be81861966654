"""How every command talks to its user: progress on stderr, and a line or two when it stops."""

import argparse
import io
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TextIO

from kvpass.errors import KVPassError, one_line
from kvpass.installation import describe_versions, lacking
from kvpass.runtime.device.launcher import launched_rank

REFUSED, INTERNAL_ERROR = 2, os.EX_SOFTWARE


class _PrintVersions(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *others: Any, **keywords: Any) -> NoReturn:
        print(describe_versions())
        parser.exit()


class Parser(argparse.ArgumentParser):
    def __init__(self, *, examples: Sequence[str] = (), epilog: str = "", **keywords: Any) -> None:
        shown = "\n  ".join(["examples:", *examples])
        super().__init__(
            epilog=f"{shown}\n\n{epilog}", formatter_class=argparse.RawDescriptionHelpFormatter, **keywords
        )
        self.add_argument("--debug", action="store_true", help="show a traceback with errors")

    def add_version_argument(self) -> None:
        self.add_argument("--version", action=_PrintVersions, nargs=0, help="name kvpass and its toolchain")

    def error(self, message: str) -> NoReturn:
        self.exit(REFUSED, f"{self.prog}: error: {message}; see {self.prog} --help\n")


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise KVPassError("standard input is closed; give a file, or a pipe")
    return sys.stdin


def read_text(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # as `json.loads` does
    except UnicodeDecodeError as error:
        raise KVPassError(f"{name} is not UTF-8 text (at byte {error.start})") from error


def _refusal(error: Exception) -> str | None:
    """None for a fault of kvpass's own."""
    if isinstance(error, KVPassError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return lacking(str(error.name))
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "there is too little memory"
    return None


def _flush_or_drop_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:  # or the flush at exit fails too
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _prepare_streams() -> None:
    # The next file to be opened would take a closed stream's number, and libraries would write into it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = sys.stderr or open(2, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
    if sys.stdout is None:
        sys.stdout = io.StringIO()
        raise KVPassError("standard output is closed; to discard the result, send it to /dev/null")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write in any script
    logger = logging.getLogger("kvpass")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def run_command(program: str, action: Callable[[], int], argv: Sequence[str] | None) -> int:
    """Gives the exit status. `action` imports and parses too, as those may fail or be interrupted."""
    try:
        _prepare_streams()
        status = action()
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        refusal = _refusal(error)
        if "--debug" in (sys.argv[1:] if argv is None else argv):
            traceback.print_exc()
        reason = refusal or (
            f"unexpected {type(error).__name__}: {one_line(error)}\n"
            "This is a fault in kvpass; --debug shows where it came from"
        )
        first, _, rest = reason.partition("\n")
        where = f"on rank {rank}, " if (rank := launched_rank()) else ""  # all print to one terminal
        print(f"{program}: error: {where}{first}\n{' '.join(rest.splitlines())}".strip(), file=sys.stderr)
        return REFUSED if refusal else INTERNAL_ERROR
    finally:
        _flush_or_drop_output()
