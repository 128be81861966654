"""Keeps an answer within a grammar, by llguidance's masks of the tokens that may come next."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from kvpass.errors import KVPassError

_DEAD_END = "no token continues it"


class ConstraintError(KVPassError):
    pass


def refusal_of(matcher: Any) -> str:
    return " ".join(
        matcher.get_error().replace("<non-verbose/>", "").replace("NoExtensionBias", _DEAD_END).split()
    )[:300]


class Constraint:
    def __init__(self, matcher: Any, ends: Collection[int], logit_count: int) -> None:
        """The `ends` are allowed only where the text so far meets the grammar."""
        self._shared, self._ends = matcher, [each for each in ends if 0 <= each < logit_count]

    @cached_property
    def _matcher(self) -> Any:
        """Copied at first use, as it may take many megabytes and the answer may be queued for long."""
        return self._shared.deep_copy()

    @property
    def is_complete(self) -> bool:
        """Nothing more can follow."""
        return bool(self._matcher.is_stopped())

    def apply(self, scores: np.ndarray, logits: np.ndarray, draft: list[int]) -> np.ndarray:
        """Masks the `scores`; or the plain `logits`, if other rules have banned all that is allowed."""
        matcher = self._matcher.deep_copy() if draft else self._matcher
        if draft and not matcher.consume_tokens(draft):
            return scores
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(scores), bitorder="little").view(bool)
        allowed[self._ends] = matcher.is_accepting()
        for each in (scores, logits):
            if (masked := np.where(allowed, each, np.float32(-np.inf))).max() > -np.inf:
                return masked
        return scores  # `advance` refuses whatever is chosen

    def advance(self, token: int) -> None:
        matcher = self._matcher
        if not (matcher.is_accepting() if token in self._ends else matcher.consume_token(token)):
            reason = refusal_of(matcher) or _DEAD_END
            raise ConstraintError(f"the answer cannot be kept within its schema or grammar: {reason}")
