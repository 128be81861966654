"""A conversation in one sequence."""

from collections.abc import Iterator

from kvpass.errors import KVPassError
from kvpass.runtime.generation import Token, continue_sequence
from kvpass.runtime.sampling import Sampler
from kvpass.runtime.sequence import Sequence
from kvpass.runtime.sink_sequence import SinkSequence

# Stands for an answer, to find what a template writes after one.
_MARK = "\ue000answer\ue001"


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


class Chat:
    def __init__(self, sequence: Sequence, sampler: Sampler, system: str | None = None) -> None:
        self._sequence, self._sampler, self._tokenizer = sequence, sampler, sequence._model._tokenizer
        if not self._tokenizer.exists:
            raise KVPassError("the artifact has no tokenizer, which a chat needs")
        self._opening = [] if system is None else [_message("system", system)]
        self._turns: list[dict[str, str]] = []
        self._unread: list[int] = []  # the last token of an answer that was cut short
        self.new_tokens = 0  # how many the model had to read for the last turn

    def answer(self, text: str, max_tokens: int) -> Iterator[Token]:
        sequence, question = self._sequence, _message("user", text)
        pending = self._after_eviction(question) if sequence._evicted else self._from_transcript(question)
        self._check_room(len(pending))
        self.new_tokens, start, tokens = len(pending), len(sequence) + len(pending), []
        for token in continue_sequence(sequence, pending, self._sampler, max_tokens):
            tokens.append(token.id)
            yield token
            if len(tokens) < max_tokens:
                self._check_room(1)
        self._unread = tokens[len(sequence) - start :]
        turn = [question, _message("assistant", self._tokenizer.decode(tokens, special_tokens=True))]
        self._turns = turn if sequence._evicted else self._turns + turn

    def _from_transcript(self, question: dict[str, str]) -> list[int]:
        """A template may rewrite earlier turns, so the sequence keeps only what is still as it was."""
        return self._sequence._crop_to(self._tokenizer.encode_chat([*self._opening, *self._turns, question]))

    def _after_eviction(self, question: dict[str, str]) -> list[int]:
        """The past can no longer be rewritten, so only what follows the last answer is added."""
        messages = [*self._opening, self._turns[-2], _message("assistant", _MARK), question]
        _, mark, text = self._tokenizer.render_chat(messages).partition(_MARK)
        if not mark:
            raise KVPassError("the chat template leaves earlier answers out, so --sink-tokens cannot be used")
        return self._unread + self._tokenizer.encode_after(self._sequence._tokens + self._unread, text)

    def _check_room(self, count: int) -> None:
        model = self._sequence._model
        if len(self._sequence) + count > model.context and not isinstance(self._sequence, SinkSequence):
            other_way = "; with --sink-tokens 4, a chat goes on" if model._interface.largest_shift else ""
            raise KVPassError(
                f"the context of {model.context} tokens is full; {model._way_to_more_room}{other_way}"
            )
