"""Stop strings, in a text that arrives in pieces."""

from collections.abc import Callable
from typing import Any

from kvpass.errors import KVPassError

MAX_STOPS, LONGEST_STOP = 64, 1024


def stop_strings(value: Any) -> list[str]:
    stops = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) and each for each in stops):
        raise KVPassError(f"--stop must be texts that are not empty, not {value!r:.40}")
    if len(stops) > MAX_STOPS or any(len(each) > LONGEST_STOP for each in stops):
        raise KVPassError(f"--stop takes at most {MAX_STOPS} texts of {LONGEST_STOP} characters")
    return list(stops)


def first_stop(text: str, stops: list[str]) -> int | None:
    """The start of the stop string that ends first. That does not depend on how the text arrived."""
    found = [(at + len(each), at) for each in stops if (at := text.find(each)) >= 0]
    return min(found)[1] if found else None


def settled_length(text: str, stops: list[str]) -> int:
    """How much of the text no stop string can start in, whatever follows."""
    starts = (at for at in range(len(text)) if any(each.startswith(text[at:]) for each in stops))
    return next(starts, len(text))


class CheckpointStops:
    """A generation config's `stop_strings`. As in transformers, one may start in the prompt, and is kept."""

    def __init__(self, stops: list[str], prompt_text: str, decode: Callable[[int], str]) -> None:
        self._stops, self._tail, self._decode = stops, prompt_text, decode

    def are_completed_by(self, token: int) -> bool:
        known, text = len(self._tail), self._tail + self._decode(token)
        self._tail = text[-max(map(len, self._stops)) :]
        return any(each in text[max(known + 1 - len(each), 0) :] for each in self._stops)
