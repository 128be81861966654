"""A conversation in one sequence."""

from collections.abc import Iterator

from kvpass.errors import KVPassError
from kvpass.runtime.generation import Token, continue_sequence
from kvpass.runtime.sampling import Sampler
from kvpass.runtime.sequence import Sequence


class Chat:
    def __init__(self, sequence: Sequence, sampler: Sampler, system: str | None = None) -> None:
        self._sequence, self._sampler, self._tokenizer = sequence, sampler, sequence._model._tokenizer
        if not self._tokenizer.exists:
            raise KVPassError("the artifact has no tokenizer, which a chat needs")
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self.new_tokens = 0  # how many the model had to read for the last turn

    def answer(self, text: str, max_tokens: int) -> Iterator[Token]:
        messages = [*self._messages, {"role": "user", "content": text}]
        # A template may rewrite earlier turns, so the sequence keeps only what is still as it was.
        pending = self._sequence._crop_to(self._tokenizer.encode_chat(messages))
        self.new_tokens, reply = len(pending), ""
        for token in continue_sequence(self._sequence, pending, self._sampler, max_tokens):
            reply += token.text
            yield token
        self._messages = [*messages, {"role": "assistant", "content": reply}]
