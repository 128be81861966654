"""The loop that turns a prompt into a stream of tokens."""

import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from kvpass.runtime.batch import chunk_tokens
from kvpass.runtime.drafters import Drafter, PromptLookup, model_drafter
from kvpass.runtime.prompt_cache import read_through_cache
from kvpass.runtime.sampling import Sampler
from kvpass.runtime.sequence import Sequence
from kvpass.runtime.speculation import Speculation

if TYPE_CHECKING:
    from kvpass.runtime.model import Model


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty while a character is incomplete, for special tokens, and without a tokenizer


@dataclass
class Tally:
    drafted: int = 0
    accepted: int = 0


def continue_sequence(
    sequence: Sequence,
    pending: list[int],
    sampler: Sampler,
    max_tokens: int,
    drafter: Drafter | None = None,
    tally: Tally | None = None,
) -> Iterator[Token]:
    """Appends `pending`, and yields what follows. The last token yielded may not have been appended.

    Every token is the sampler's choice from the model's own logits. A draft only has those logits computed
    early, for as long as it foresaw the choices.
    """
    model, tally = sequence._model, tally or Tally()
    end_tokens, vocab_size = model._manifest.text.end_tokens, model._interface.vocab_size
    speculation = drafter and Speculation(
        drafter, lambda token: token < vocab_size and token not in end_tokens
    )
    decode = model._tokenizer.stream(sequence._tokens + pending)
    while max_tokens > 0:
        draft = []
        if speculation:
            tokens = sequence._tokens + pending
            most = min(max_tokens - 1, model.context - len(tokens), chunk_tokens(model._interface) - 1)
            draft = speculation.propose(tokens, most)
        chosen = []
        rows = sequence._run(model._token_ids(pending + draft), len(draft) + 1, sampler.is_greedy)
        for row, guess in zip(rows, [*draft, None], strict=True):
            chosen.append(int(row) if sampler.is_greedy else sampler.choose(row))
            if chosen[-1] != guess:
                break
        if speculation:
            accepted = len(chosen) - 1
            sequence.drop(len(draft) - accepted)
            speculation.learn(accepted)
            tally.drafted += len(draft)
            tally.accepted += accepted
        for token in chosen:
            if token in end_tokens:
                return
            yield Token(token, decode(token))
        pending, max_tokens = chosen[-1:], max_tokens - len(chosen)


def generate_tokens(
    model: "Model",
    prompt: list[int],
    sampler: Sampler,
    max_tokens: int,
    draft: "Model | None",
    prompt_lookup: bool,
    prompt_cache: Path | None,
    tally: Tally,
) -> Generator[Token, None, None]:
    with ExitStack() as stack:
        sequence = stack.enter_context(model.new_sequence())
        drafter: Drafter | None = PromptLookup() if prompt_lookup else None
        if draft is not None:
            drafter = model_drafter(stack.enter_context(draft.new_sequence()), model, sampler)
        pending = prompt if prompt_cache is None else read_through_cache(sequence, prompt, prompt_cache)
        yield from continue_sequence(sequence, pending, sampler, max_tokens, drafter, tally)


class Generation:
    """Made by `Model.generate`. It holds its slots from the first token until it ends or is closed."""

    def __init__(self, tokens: Generator[Token, None, None], tally: Tally) -> None:
        self._tokens, self._tally = tokens, tally
        self._turn = threading.RLock()  # a generator fails if two threads are inside it

    @property
    def drafted(self) -> int:
        """How many drafted tokens the model has checked so far."""
        return self._tally.drafted

    @property
    def accepted(self) -> int:
        """How many of those it kept."""
        return self._tally.accepted

    def close(self) -> None:
        with self._turn:
            self._tokens.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        with self._turn:
            return next(self._tokens)
