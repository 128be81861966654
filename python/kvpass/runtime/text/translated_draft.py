"""A draft model with another tokenizer, reached by way of the text."""

from collections.abc import Iterator

from kvpass.runtime.cache.history import common_length
from kvpass.runtime.decoding.drafters import Drafter, Guess
from kvpass.runtime.text.tokenizer import Tokenizer


class TranslatedDraft:
    def __init__(self, inner: Drafter, own: Tokenizer, target: Tokenizer) -> None:
        self.step_cost = inner.step_cost
        self._inner, self._own, self._target = inner, own, target

    def drafts(self, tokens: list[int]) -> Iterator[list[Guess]]:
        # All of it each time, since new text can change how the text before it is cut.
        text = self._target.decode(tokens)
        own_tokens = self._own.encode(text, raw=True) if text else []
        if not own_tokens or text.endswith("\ufffd"):
            return
        decode, drafted_text = self._own.stream(own_tokens), ""
        draft: list[Guess] = []
        for own_draft in self._inner.drafts(own_tokens):
            drafted_text += decode(own_draft[-1].token)
            ids = self._target.encode_after(tokens, drafted_text)
            kept = common_length(ids, [guess.token for guess in draft])
            draft = [*draft[:kept], *(Guess(token, own_draft[-1].chance) for token in ids[kept:])]
            yield draft

    def close(self) -> None:
        self._inner.close()
