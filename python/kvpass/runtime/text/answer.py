"""One answer: how each of its tokens is chosen, and where it ends."""

from typing import Any

import numpy as np

from kvpass.errors import KVPassError
from kvpass.runtime.decoding.constraint import Constraint
from kvpass.runtime.decoding.logit_rules import LogitRules
from kvpass.runtime.decoding.logprobs import Logprobs, logprobs_of
from kvpass.runtime.text.calls import BareCalls, MarkedCalls
from kvpass.runtime.text.grammar import Frame, grammar_of
from kvpass.runtime.text.options import Decoding
from kvpass.runtime.text.response import ResponseReader
from kvpass.runtime.text.stops import CheckpointStops
from kvpass.runtime.text.tokenizer import Tokenizer
from kvpass.runtime.text.tools import BARE_DELIMITERS, ToolCall, Tools
from kvpass.runtime.text.transcript import Token, Transcript


def _call_format(
    tokenizer: Tokenizer, tools: Tools, is_constrained: bool
) -> tuple[list[str], dict[str, Any]]:
    """A call's delimiters for a grammar, and the response template's field that parses one, if any."""
    own = tokenizer.settings.tool_calls
    if is_constrained:
        own = own if tokenizer.takes_tools else {}  # the model was told to write bare JSON
        return own.get("delimiters", BARE_DELIMITERS), own.get("constrained_field", {})
    if not own and tokenizer.takes_tools:
        raise KVPassError(
            "kvpass does not know how this model writes a tool call; "
            "force one with --tool-choice required, or with a tool's name"
        )
    return BARE_DELIMITERS, own.get("field", {})


class Answer:
    def __init__(
        self,
        prompt: list[int],
        decoding: Decoding,
        tokenizer: Tokenizer,
        logit_count: int,
        *,
        is_chat: bool,
        room: int = 0,
        number: int = 0,
    ) -> None:
        """With `is_chat`, the prompt ends as the chat template starts an answer, so reasoning is told apart.

        `room` is the limit if `decoding` has none. `number` says which of several answers this is.
        """
        self.prompt, self.sampler, self._decoding = prompt, decoding.sampler(number), decoding
        self.max_tokens = room if decoding.max_tokens is None else int(decoding.max_tokens)
        self.ids: list[int] = []
        self.finish: str | None = None if self.max_tokens else "length"  # as `finish_reason`
        self._logprobs: Logprobs | None = None  # of the token that was chosen last
        settings, content = tokenizer.settings, decoding.format
        tools = decoding.offered if decoding.offered and decoding.offered.callable else None
        self._most_calls = 1 if tools and not tools.is_parallel else None
        is_constrained = content is not None or (tools is not None and (tools.is_forced or tools.is_strict))

        if max([*decoding.stop_ids, *decoding.penalties.tokens], default=0) >= logit_count:
            raise KVPassError(f"--stop-token-ids and --logit-bias take token ids below {logit_count}")
        if (decoding.stop_strings or is_constrained) and not tokenizer.exists:
            raise KVPassError(
                "stop strings, schemas and grammars need a tokenizer, and the artifact has none"
            )
        # A special token has no text in which to find it.
        marks = [*decoding.stop_strings, *(settings.tool_calls.get("ends", []) if tools else [])]
        special = {each: token for each in marks if (token := tokenizer.special_token(each)) is not None}
        stops = [each for each in decoding.stop_strings if each not in special]
        if stops and content is not None:
            raise KVPassError(
                "--stop could cut the answer before it meets its schema or grammar; leave one out"
            )
        self._ends = {
            *([] if decoding.ignore_eos else settings.end_tokens),
            *decoding.stop_ids,
            *special.values(),
        }
        self._rules = LogitRules(settings.generation | decoding.overrides, list(self._ends), logit_count)
        self._checkpoint_stops = None if is_constrained else self._stops_of_checkpoint(tokenizer)

        delimiters, field = _call_format(tokenizer, tools, is_constrained) if tools else (BARE_DELIMITERS, {})
        reader = None
        if field or (is_chat and settings.response_template):
            marked = MarkedCalls(field, tools) if tools and field else None
            reader = ResponseReader(tokenizer, prompt, marked, content is not None and not content.is_json)
        bare = BareCalls(tools) if tools and not (field and tokenizer.takes_tools) else None
        self._transcript = Transcript(reader or tokenizer.stream(prompt), bare, stops)
        self._constraint: Constraint | None = None
        if is_constrained:
            grammar = grammar_of(
                reader.frame() if reader else Frame(), content, tools, delimiters, tokenizer.marks
            )
            self._constraint = Constraint(tokenizer.matchers.compile(grammar), self._ends, logit_count)

    def _stops_of_checkpoint(self, tokenizer: Tokenizer) -> CheckpointStops | None:
        if not (stops := self._rules.stop_strings):
            return None
        if not tokenizer.exists:
            raise KVPassError(
                "stop_strings need a tokenizer; --generation-config none generates without them"
            )
        most_bytes = max(len(each.encode(errors="replace")) for each in stops)
        tail = tokenizer.decode(self.prompt[-most_bytes:], special_tokens=True)
        return CheckpointStops(stops, tail, tokenizer.stream(self.prompt, special_tokens=True))

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - len(self.ids)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._transcript.calls

    @property
    def needs_logits(self) -> bool:
        """Otherwise the device's own greedy token will do."""
        decoding = self._decoding
        is_plain = not (self._rules.changes_logits or decoding.penalties.changes_logits or self._constraint)
        return not (is_plain and self.sampler.is_greedy and decoding.logprobs is None)

    def scores(self, logits: np.ndarray, draft: list[int]) -> np.ndarray:
        """What the sampler is given for the token after the answer so far and `draft`."""
        scores, penalties = logits, self._decoding.penalties
        if self._rules.changes_logits:
            new = self.ids + draft
            scores = self._rules.apply(scores, self.prompt + new, len(new), len(new) + 1 == self.max_tokens)
        if penalties.changes_logits:
            scores = penalties.apply(scores, self.ids + draft)
        return self._constraint.apply(scores, logits, draft) if self._constraint else scores

    def choose(self, row: Any) -> int:
        """From logits, or from the greedy token if they are not needed."""
        if not isinstance(row, np.ndarray):
            return int(row)
        token = self.sampler.choose(self.scores(row, []))
        if (alternatives := self._decoding.logprobs) is not None:
            self._logprobs = logprobs_of(row, token, alternatives)
        return token

    def add(self, token: int) -> list[Token]:
        """Gives the tokens whose text is now known."""
        if self._constraint:
            self._constraint.advance(token)
        if token in self._ends:
            return self.end("end")
        self.ids.append(token)
        ready = self._transcript.add(token, self._logprobs)
        if (
            self._transcript.has_stopped
            or len(self.tool_calls) == self._most_calls
            or (self._constraint and self._constraint.is_complete)
            or (self._checkpoint_stops and self._checkpoint_stops.are_completed_by(token))
        ):
            return ready + self.end("end")
        return ready if self.tokens_left else ready + self.end("length")

    def end(self, reason: str) -> list[Token]:
        """Gives any tokens that were held back."""
        self._constraint = None  # frees its matcher
        rest = self._transcript.finish(is_whole=reason == "end")
        self.finish = "end" if reason == "length" and self._transcript.has_stopped else reason
        return rest
