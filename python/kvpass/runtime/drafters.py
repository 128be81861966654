"""Ways to guess a model's next tokens cheaply."""

from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from kvpass.artifact.manifest import WEIGHTS_FILE
from kvpass.errors import KVPassError
from kvpass.runtime.answer import Answer
from kvpass.runtime.sampling import Sampler
from kvpass.runtime.sequence import Sequence, common_length
from kvpass.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kvpass.runtime.model import Model

# How often a text goes on as it did before, once its last 1, 2, ... tokens have.
_CHANCE_BY_MATCH = (0.3, 0.5, 0.65, 0.75, 0.8, 0.85, 0.9, 0.93)
# How often two models agree where the smaller is at a loss.
_LEAST_CHANCE = 0.25
# Of a long prompt, a draft model reads only as much of the end as adds this share to the target's reading.
_PROMPT_SHARE, _ALWAYS_READ = 0.08, 64


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right if those before it are, by the drafter's own reckoning


class Drafter(Protocol):
    step_cost: float  # in decode steps of the target

    def drafts(self, tokens: list[int]) -> Iterator[list[Guess]]:
        """Each step gives the whole draft so far, of what follows `tokens`."""


class PromptLookup:
    """Copies what followed the longest earlier match of the last few tokens; of equal ones, the latest."""

    step_cost = 0.0

    def drafts(self, tokens: list[int]) -> Iterator[list[Guess]]:
        text = np.array(tokens)
        follows, matched = np.arange(1, len(text)), 0
        while matched < min(len(_CHANCE_BY_MATCH), len(text)):
            longer = follows[(follows > matched) & (text[follows - 1 - matched] == text[-1 - matched])]
            if not len(longer):
                break
            follows, matched = longer, matched + 1
        draft: list[Guess] = []
        while matched:
            source = tokens[follows[-1] :]  # a copy that catches up with itself repeats
            chance = _CHANCE_BY_MATCH[min(matched + len(draft), len(_CHANCE_BY_MATCH)) - 1]
            draft = [*draft, Guess(source[len(draft) % len(source)], chance)]
            yield draft


class DraftModel:
    """A smaller model, which is given tokens of its own vocabulary."""

    def __init__(self, sequence: Sequence, answer: Answer | None, logit_count: int, step_cost: float) -> None:
        """It chooses as `answer` will, or without one greedily."""
        self.step_cost = step_cost
        self._sequence, self._answer, self._logit_count = sequence, answer, logit_count
        self._sampler = answer.sampler if answer else Sampler()
        self._interface = sequence._model._interface
        self._start = 0  # its context may be shorter than the text

    def drafts(self, tokens: list[int]) -> Iterator[list[Guess]]:
        context, vocab_size = self._interface.context, self._interface.vocab_size
        if not len(self._sequence):
            affordable = _PROMPT_SHARE * len(tokens) / max(self.step_cost, _PROMPT_SHARE)
            self._start = max(len(tokens) - max(round(affordable), _ALWAYS_READ), 0)
        if not 0 < len(tokens) - self._start <= context:
            self._start = max(len(tokens) - (context + 1) // 2, 0)
        # Models that share a tokenizer may still pad their vocabularies to different sizes.
        pending = self._sequence._crop_to([min(token, vocab_size - 1) for token in tokens[self._start :]])
        shared = min(vocab_size, self._interface.logit_count, self._logit_count)
        draft: list[Guess] = []
        for ahead in count():
            if len(self._sequence) + len(pending) > context:
                return
            logits = np.full(self._logit_count, -np.inf, np.float32)
            logits[:shared] = self._sequence.extend(pending)[:shared]
            if self._answer:
                logits = self._answer.scores(logits, [guess.token for guess in draft])
            token, clarity = self._sampler.foresee(logits, ahead)
            draft, pending = [*draft, Guess(token, _LEAST_CHANCE + (1 - _LEAST_CHANCE) * clarity)], [token]
            yield draft


class TranslatedDraft:
    """A draft model with another tokenizer, reached by way of the text."""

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


def relative_cost(draft: "Model", target: "Model") -> float:
    """A decode step takes as long as reading the weights. Unlike a timing, this is the same in every run."""
    return draft._manifest.files[WEIGHTS_FILE] / target._manifest.files[WEIGHTS_FILE]


def needs_translation(draft: "Model", target: "Model") -> bool:
    if draft._tokenizer.exists and target._tokenizer.exists:
        return draft._tokenizer.fingerprint != target._tokenizer.fingerprint
    if draft._interface.vocab_size != target._interface.vocab_size:
        raise KVPassError("the draft has another vocabulary, so both models need a tokenizer")
    return False


def model_drafter(sequence: Sequence, target: "Model", answer: Answer) -> Drafter:
    """Drafts in `sequence`, which is the draft model's."""
    draft = sequence._model
    cost = relative_cost(draft, target)
    if not needs_translation(draft, target):
        return DraftModel(sequence, answer, target._interface.logit_count, cost)
    greedy = DraftModel(sequence, None, draft._interface.logit_count, cost)
    return TranslatedDraft(greedy, draft._tokenizer, target._tokenizer)
