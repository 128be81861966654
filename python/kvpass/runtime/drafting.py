"""Sets up speculative decoding for a request."""

from typing import Protocol

from kvpass.artifact.manifest import Manifest
from kvpass.errors import KVPassError
from kvpass.runtime.cache.cache import Cache
from kvpass.runtime.decoding.drafters import Drafter, DraftModel
from kvpass.runtime.decoding.speculation import Speculation
from kvpass.runtime.text.answer import Answer
from kvpass.runtime.text.tokenizer import Tokenizer
from kvpass.runtime.text.translated_draft import TranslatedDraft


class Loaded(Protocol):
    manifest: Manifest
    cache: Cache

    @property
    def tokenizer(self) -> Tokenizer: ...


def relative_cost(draft: Loaded, target: Loaded) -> float:
    """A decode step takes as long as reading the weights. Unlike a timing, this is the same in every run."""
    return draft.manifest.weight_bytes / target.manifest.weight_bytes


def needs_translation(draft: Loaded, target: Loaded) -> bool:
    if draft.tokenizer.exists and target.tokenizer.exists:
        return draft.tokenizer.fingerprint != target.tokenizer.fingerprint
    if draft.manifest.interface.vocab_size != target.manifest.interface.vocab_size:
        raise KVPassError("the draft has another vocabulary, so both models need a tokenizer")
    return False


def model_drafter(draft: Loaded, target: Loaded, answer: Answer) -> Drafter:
    cost = relative_cost(draft, target)
    if not needs_translation(draft, target):
        return DraftModel(draft.cache, answer, target.manifest.interface.logit_count, cost, draft)
    greedy = DraftModel(draft.cache, None, draft.manifest.interface.logit_count, cost, draft)
    return TranslatedDraft(greedy, draft.tokenizer, target.tokenizer)


def speculation(drafter: Drafter, target: Manifest) -> Speculation:
    vocab_size, end_tokens = target.interface.vocab_size, target.text.end_tokens
    return Speculation(drafter, lambda token: token < vocab_size and token not in end_tokens)
