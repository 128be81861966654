"""A conversation in one sequence."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import token_ids
from kvpass.runtime.decoding.request import Request
from kvpass.runtime.model import Model
from kvpass.runtime.text.conversation import Message, conversation_of
from kvpass.runtime.text.options import Decoding
from kvpass.runtime.text.transcript import Token

# Stands for an answer, to find what a template writes after one.
_PLACEHOLDER = "\ue000answer\ue001"


class Chat:
    def __init__(
        self,
        model: Model,
        decoding: Decoding,
        system: str | None = None,
        sink_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._model, self._decoding, self._tokenizer = model, decoding, model.tokenizer
        if not self._tokenizer.exists:
            reason = self._tokenizer.settings.refusal or "the artifact has no tokenizer"
            raise KVPassError(f"{reason}, so it cannot chat")
        opening = conversation_of(self._tokenizer, [], system, None, chat_template_kwargs)
        self._opening, self._keywords = opening.messages, opening.keywords
        self.sequence = model.new_sequence(sink_tokens=model.sinks_for(sink_tokens, opening))
        self._history = self.sequence.history
        self._turns: list[Message] = []
        self._unread: list[int] = []  # of the last turn, if it was cut short
        self._request: Request | None = None
        self._is_stopped = False
        self._answers = 0
        self.new_tokens = 0  # how many the model had to read for the last turn
        self.finish_reason: str | None = None  # of the last answer

    def answer(self, text: str) -> Iterator[Token]:
        self._is_stopped = False
        model, history, question = self._model, self._history, self._tokenizer.message("user", text)
        with model.cache.lock.held():
            pending = self._after_eviction(question) if history.evicted else self._from_transcript(question)
            pending = token_ids(pending, model.manifest.interface.vocab_size)
            self._check_room(len(pending))
            self.new_tokens, evicted, tokens = len(pending), history.evicted, []
            answer = model.new_answer(
                history.tokens + pending,
                self._decoding,
                is_chat=True,
                sinks=history.sinks,
                number=self._answers,
            )
            self._request, self._answers = Request(answer), self._answers + 1
            self._request.continue_in(history, pending)
        if self._is_stopped:  # while the turn was being encoded
            self._request.cancel()
        try:
            with closing(model.stream(self._request)) as stream:
                for token in stream:
                    tokens.append(token)
                    yield token
        except KVPassError:
            self._check_room(1)  # says more, if that was the cause
            raise
        self._unread = (answer.prompt + answer.ids)[len(history) - evicted :]
        self.finish_reason = stream.finish_reason
        turn = [question, self._as_message(tokens)]
        self._turns = turn if history.evicted else self._turns + turn

    def stop(self) -> None:
        """Ends the answer after this step, and keeps it as far as it came. A signal handler may call it."""
        self._is_stopped = True
        if self._request:
            self._request.cancel()

    def _as_message(self, tokens: list[Token]) -> Message:
        ids = [token.id for token in tokens]
        if self._tokenizer.settings.response_template or self._decoding.stop_strings:
            content, reasoning = (
                "".join(each.text for each in tokens),
                "".join(each.reasoning for each in tokens),
            )
        else:
            content, reasoning = self._tokenizer.decode(ids, special_tokens=True), ""
        return self._tokenizer.message("assistant", content, reasoning.strip(), set(ids))

    def _from_transcript(self, question: Message) -> list[int]:
        """A template may rewrite earlier turns, so the sequence keeps only what is still as it was."""
        messages = [*self._opening, *self._turns, question]
        return self._history.crop_to(self._tokenizer.encode_chat(messages, self._keywords))

    def _after_eviction(self, question: Message) -> list[int]:
        """The past can no longer be rewritten, so only what follows the last answer is added."""
        messages = [*self._opening, self._turns[-2], {"role": "assistant", "content": _PLACEHOLDER}, question]
        _, mark, text = self._tokenizer.render_chat(messages, self._keywords).partition(_PLACEHOLDER)
        if not mark:
            raise KVPassError("the chat template leaves earlier answers out, so --sink-tokens cannot be used")
        return self._unread + self._tokenizer.encode_after(self._history.tokens + self._unread, text)

    def _check_room(self, count: int) -> None:
        cache = self._model.cache
        if len(self._history) + count > cache.capacity and self._history.sinks is None:
            other_way = (
                "; with --sink-tokens 4, a chat goes on" if cache.manifest.interface.largest_shift else ""
            )
            raise KVPassError(
                f"the context of {cache.capacity} tokens is full; {cache.way_to_more_room}{other_way}"
            )
