"""The loop that turns a prompt into a stream of tokens."""

import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from kvpass.errors import KVPassError
from kvpass.runtime.answer import Answer, Token
from kvpass.runtime.batch import NotFiniteError, chunk_tokens
from kvpass.runtime.drafters import Drafter, PromptLookup, model_drafter
from kvpass.runtime.prompt_cache import read_through_cache
from kvpass.runtime.sequence import Sequence
from kvpass.runtime.speculation import Speculation

if TYPE_CHECKING:
    from kvpass.runtime.model import Model


@dataclass
class Tally:
    drafted: int = 0
    accepted: int = 0


def continue_sequence(
    sequence: Sequence,
    pending: list[int],
    answer: Answer,
    drafter: Drafter | None = None,
    tally: Tally | None = None,
) -> Iterator[Token]:
    """Appends `pending`, and yields what follows. The last token yielded may not have been appended.

    Every token is the answer's choice from the model's own logits. A draft only has those logits computed
    early, for as long as it foresaw the choices.
    """
    model, tally = sequence._model, tally or Tally()
    end_tokens, vocab_size = model._manifest.text.end_tokens, model._interface.vocab_size
    speculation = drafter and Speculation(
        drafter, lambda token: token < vocab_size and token not in end_tokens
    )
    while not answer.finish:
        draft: list[int] = []
        try:
            if speculation:
                tokens = sequence._tokens + pending
                most = min(
                    answer.tokens_left, model.context + 1 - len(tokens), chunk_tokens(model._interface)
                )
                draft = speculation.propose(tokens, most - 1)
            rows = sequence._run(model._token_ids(pending + draft), len(draft) + 1, not answer.needs_logits)
        except KVPassError as error:
            if speculation and isinstance(error, NotFiniteError):
                speculation = None  # the fault may be the draft model's, or a wrong guess's
                continue
            yield from answer.end("error")
            raise
        ready, accepted = [], 0
        for row, guess in zip(rows, [*draft, None], strict=True):
            ready += answer.add(token := answer.choose(row))
            if token != guess or answer.finish:
                break
            accepted += 1
        if speculation:
            sequence.drop(len(draft) - accepted)
            speculation.learn(accepted)
            tally.drafted += len(draft)
            tally.accepted += accepted
        yield from ready
        pending = [token]


def generate_tokens(
    model: "Model",
    answer: Answer,
    draft: "Model | None",
    prompt_lookup: bool,
    prompt_cache: Path | None,
    tally: Tally,
) -> Generator[Token, None, None]:
    with ExitStack() as stack:
        sequence, prompt = stack.enter_context(model.new_sequence()), answer.prompt
        drafter: Drafter | None = PromptLookup() if prompt_lookup else None
        if draft is not None:
            drafter = model_drafter(stack.enter_context(draft.new_sequence()), model, answer)
        pending = prompt if prompt_cache is None else read_through_cache(sequence, prompt, prompt_cache)
        yield from continue_sequence(sequence, pending, answer, drafter, tally)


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
