"""`kvpass COMMAND ...`: dispatches to the file of that name, and turns refusals into exit status 2."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence

from kvpass.cli import bench, chat, export, generate, plan, verify
from kvpass.errors import KVPassError

COMMANDS = {
    "plan": plan,
    "export": export,
    "generate": generate,
    "chat": chat,
    "verify": verify,
    "bench": bench,
}


def report_refusals(program: str, action: Callable[[], int], *, debug: bool = False) -> int:
    try:
        return action()
    except KVPassError as error:
        if debug:
            raise
        print(f"{program}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 141


def log_to_stderr() -> None:
    logger = logging.getLogger("kvpass")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kvpass", description="Compile Hugging Face language models with IREE, and run them."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument("--debug", action="store_true", help="show a traceback with errors")
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    log_to_stderr()
    return report_refusals("kvpass", lambda: arguments.run(arguments), debug=arguments.debug)
