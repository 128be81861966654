"""A draft model with another tokenizer, reached by way of the text."""

from kvpass.runtime.decoding.drafters import Drafter
from kvpass.runtime.text.tokenizer import Tokenizer


class TranslatedDraft:
    def __init__(self, inner: Drafter, own: Tokenizer, target: Tokenizer) -> None:
        self.step_cost = inner.step_cost
        self._inner, self._own, self._target = inner, own, target

    def draft(self, tokens: list[int], steps: int) -> list[int]:
        # All of it each time, since new text can change how the text before it is tokenized.
        text = self._target.decode(tokens)
        own_tokens = self._own.encode(text, raw=True) if text else []
        if not own_tokens or text.endswith("\ufffd"):
            return []
        drafted = "".join(map(self._own.stream(own_tokens), self._inner.draft(own_tokens, steps)))
        return self._target.encode_after(tokens, drafted)

    def close(self) -> None:
        self._inner.close()
