"""What an answer's tokens say: its text up to any stop string, its reasoning and its tool calls."""

from dataclasses import dataclass, field, replace

from kvpass.runtime.decoding.logprobs import Logprobs
from kvpass.runtime.text.backends import Stream
from kvpass.runtime.text.calls import BareCalls
from kvpass.runtime.text.response import ResponseReader
from kvpass.runtime.text.stops import first_stop, settled_length
from kvpass.runtime.text.tools import ToolCall


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty while a character is incomplete, for special tokens, and without a tokenizer
    reasoning: str = ""
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = field(default=None, hash=False)
    tool_calls: tuple[ToolCall, ...] = field(default=(), hash=False)  # those that it completes


class Transcript:
    """Holds tokens back for as long as their text may change."""

    def __init__(self, reader: ResponseReader | Stream, bare: BareCalls | None, stops: list[str]) -> None:
        self._reader, self._bare, self._stops = reader, bare, stops
        self._held: list[Token] = []
        # A parser may keep text until the end, and the last token then takes it.
        self._always_held = int(isinstance(reader, ResponseReader) or bare is not None)
        self.calls: list[ToolCall] = []
        self.has_stopped = self._is_finished = False

    def add(self, token: int, logprobs: Logprobs | None) -> list[Token]:
        """Gives the tokens that are now settled."""
        reader = self._reader
        text, reasoning = reader.read(token) if isinstance(reader, ResponseReader) else (reader(token), "")
        self._held.append(Token(token, "", "", *(logprobs or (None, None))))
        self._extend(self._bare.read(text) if self._bare else text, reasoning, [])
        count = len(self._held) - self._always_held
        if self._stops and not self.has_stopped:
            left = settled_length("".join(each.text for each in self._held), self._stops)
            count = min(count, sum((left := left - len(each.text)) >= 0 for each in self._held))
        ready, self._held = self._held[:count], self._held[count:]
        return ready

    def finish(self, *, is_whole: bool) -> list[Token]:
        """Gives the rest."""
        if self._held and not self.has_stopped and not self._is_finished:
            self._is_finished = True  # a parser that has failed here is not tried again
            reader = self._reader
            text, reasoning = (
                reader.finish(is_whole=is_whole) if isinstance(reader, ResponseReader) else ("", "")
            )
            calls: list[ToolCall] = []
            if self._bare:
                text = self._bare.read(text)
                rest, calls = self._bare.finish()
                text += rest
            self._extend(text, reasoning, calls)
        ready, self._held = self._held, []
        return ready

    def _extend(self, text: str, reasoning: str, calls: list[ToolCall]) -> None:
        if isinstance(self._reader, ResponseReader):
            calls = self._reader.take_calls() + calls
        last = self._held[-1]
        self._held[-1] = replace(
            last,
            text=last.text + text,
            reasoning=last.reasoning + reasoning,
            tool_calls=(*last.tool_calls, *calls),
        )
        self.calls += calls
        if (
            not self._stops
            or (left := first_stop("".join(each.text for each in self._held), self._stops)) is None
        ):
            return
        self.has_stopped = True
        for at, each in enumerate(self._held):
            self._held[at], left = replace(each, text=each.text[:left]), max(left - len(each.text), 0)
