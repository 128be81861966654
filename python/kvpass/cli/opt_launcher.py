"""Starts `kvpass-opt` in a child process: MLIR's parsers crash on deep nesting and on damaged bytecode."""

import os
import signal
import sys

from kvpass.cli.reporting import run_command
from kvpass.errors import KVPassError

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)


def _run_opt() -> int:
    from kvpass.cli import opt  # here, so that a host without the compiler is told so in a line

    return opt.main()


def _wait_for(child: int) -> int:
    def stop(number: int, frame: object) -> None:
        os.kill(child, signal.SIGKILL)
        sys.exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if -status in _CRASHES:
        cause = "the input is damaged, or nested too deeply"
        if any(each.startswith("--load-pass-plugin") for each in sys.argv):
            cause = f"a plugin's pass has used an op or a value that was erased, or {cause}"
        raise KVPassError(f"MLIR stopped with {signal.Signals(-status).name}; {cause}")
    return status if status >= 0 else 128 - status


def main() -> int:
    def run() -> int:
        child = 0 if "--debug" in sys.argv else os.fork()
        return _wait_for(child) if child else _run_opt()

    return run_command("kvpass-opt", run, None)
