"""The loop that turns a prompt into a stream of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvpass.runtime.sampling import Sampler
from kvpass.runtime.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kvpass.runtime.model import Model


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty while a character is incomplete, for special tokens, and without a tokenizer


def generate_tokens(
    model: "Model",
    prompt: list[int],
    sampler: Sampler,
    max_tokens: int,
    end_tokens: list[int],
    tokenizer: Tokenizer,
) -> Iterator[Token]:
    decode = tokenizer.stream(prompt)
    with model.new_sequence() as sequence:
        pending = prompt
        for _ in range(max_tokens):
            token = sampler.choose(sequence.extend(pending))
            if token in end_tokens:
                return
            yield Token(token, decode(token))
            pending = [token]
