"""A conversation in one sequence."""

from collections.abc import Iterator

from kvpass.errors import KVPassError
from kvpass.runtime.answer import Decoding, Token
from kvpass.runtime.generation import continue_sequence
from kvpass.runtime.sequence import Sequence
from kvpass.runtime.sink_sequence import SinkSequence
from kvpass.runtime.text.tokenizer import Message

# Stands for an answer, to find what a template writes after one.
_MARK = "\ue000answer\ue001"


class Chat:
    def __init__(self, sequence: Sequence, decoding: Decoding, system: str | None = None) -> None:
        self._sequence, self._decoding, self._tokenizer = sequence, decoding, sequence._model._tokenizer
        if not self._tokenizer.exists:
            reason = self._tokenizer.settings.refusal or "the artifact has no tokenizer"
            raise KVPassError(f"{reason}, so it cannot chat")
        self._opening = [] if system is None else [self._tokenizer.message("system", system)]
        self._turns: list[Message] = []
        self._unread: list[int] = []  # the last token of an answer that was cut short
        self.new_tokens = 0  # how many the model had to read for the last turn

    def answer(self, text: str) -> Iterator[Token]:
        sequence, question = self._sequence, self._tokenizer.message("user", text)
        pending = self._after_eviction(question) if sequence._evicted else self._from_transcript(question)
        self._check_room(len(pending))
        self.new_tokens, start, tokens = len(pending), len(sequence) + len(pending), []
        answer = sequence._model._new_answer(sequence._tokens + pending, self._decoding, is_chat=True)
        try:
            for token in continue_sequence(sequence, pending, answer):
                tokens.append(token)
                yield token
        except KVPassError:
            self._check_room(1)  # says more, if that was the cause
            raise
        self._unread = answer.ids[len(sequence) - start :]
        turn = [question, self._as_message(tokens)]
        self._turns = turn if sequence._evicted else self._turns + turn

    def _as_message(self, tokens: list[Token]) -> Message:
        ids = [token.id for token in tokens]
        if self._tokenizer.settings.response_template:
            content, reasoning = (
                "".join(each.text for each in tokens),
                "".join(each.reasoning for each in tokens),
            )
        else:
            content, reasoning = self._tokenizer.decode(ids, special_tokens=True), ""
        return self._tokenizer.message("assistant", content, reasoning.strip(), set(ids))

    def _from_transcript(self, question: Message) -> list[int]:
        """A template may rewrite earlier turns, so the sequence keeps only what is still as it was."""
        return self._sequence._crop_to(self._tokenizer.encode_chat([*self._opening, *self._turns, question]))

    def _after_eviction(self, question: Message) -> list[int]:
        """The past can no longer be rewritten, so only what follows the last answer is added."""
        messages = [*self._opening, self._turns[-2], {"role": "assistant", "content": _MARK}, question]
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
