"""Refusals that point at an operation and the source line it came from."""

import re
from pathlib import PurePath

from iree.compiler import ir

from kvpass.errors import KVPassError

WAY_OUT = 'run this model in transformers, or see "Adding a family" in docs/contributing.md'


def source_line(location: ir.Location) -> tuple[str, int] | None:
    """The innermost frame that is not inside torch itself."""
    frames = [(path, int(line)) for path, line in re.findall(r'"([^"]+)":(\d+):\d+', str(location))]
    return next((frame for frame in frames if "torch" not in PurePath(frame[0]).parts[-4:-1]), None)


def describe(location: ir.Location) -> str:
    frame = source_line(location)
    return "an unknown line" if frame is None else f"{PurePath(frame[0]).name}:{frame[1]}"


class RefusalError(KVPassError):
    """The model would be wrong if the pass went on."""

    def __init__(self, op: ir.Operation, reason: str) -> None:
        super().__init__(f"{reason} (at {describe(op.location)})" if source_line(op.location) else reason)
        self.reason = reason
        self.source = source_line(op.location)


class TooLongError(RefusalError):
    """The model would be right with a context of `limit`."""

    def __init__(self, op: ir.Operation, reason: str, limit: int) -> None:
        super().__init__(op, f"{reason}; use --context {limit} or less")
        self.limit = limit


def unsupported(op: ir.Operation, what: str) -> RefusalError:
    """The refusal of a valid model that needs something kvpass lacks."""
    return RefusalError(op, f"kvpass has no support for {what}; {WAY_OUT}")
