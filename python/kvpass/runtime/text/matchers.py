"""Compiles grammars for one vocabulary, with llguidance."""

from collections.abc import Callable
from typing import Any

from kvpass.errors import KVPassError
from kvpass.runtime.decoding.constraint import refusal_of

_SPECIAL = b"\xff"  # llguidance's prefix for a token that no text matches


class _Vocabulary:
    """As llguidance's `TokenizerWrapper` takes it."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], encode: Callable[[str], list[int]]) -> None:
        # An end token of its own, beyond the model's: those may be several or none, so `Constraint` has them.
        self.tokens, self.eos_token_id = [*tokens, _SPECIAL + b"<end>"], len(tokens)
        self._encode = encode

    def __call__(self, text: bytes) -> list[int]:
        """For text that a grammar forces. A tokenizer that would change it is passed over."""
        ids = self._encode(text.decode())
        if max(ids, default=0) < len(self.tokens) and b"".join(self.tokens[each] for each in ids) == text:
            return ids
        return []


class Matchers:
    def __init__(
        self, tokens: list[bytes], marks: dict[str, int], encode: Callable[[str], list[int]]
    ) -> None:
        """The `marks` are tokens that a grammar can name, and that are never part of a text."""
        import llguidance  # here, as only a constraint needs it

        special = set(marks.values())
        tokens = [_SPECIAL + each if at in special else each for at, each in enumerate(tokens)]
        tokens = [each if at in special or each[:1] != _SPECIAL else b"" for at, each in enumerate(tokens)]
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokens, encode)))
        self._latest: tuple[str, Any] = ("", None)  # for several answers to one prompt

    def compile(self, grammar: str) -> Any:
        import llguidance

        known, matcher = self._latest
        if known != grammar:
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
            matcher.compute_bitmask()  # some faults show only now
            # A warning says that some of a schema would be ignored.
            if reason := refusal_of(matcher) or " ".join(matcher.get_grammar_warnings())[:300]:
                raise KVPassError(f"the schema, regex or grammar cannot be used: {reason}")
            self._latest = grammar, matcher
        return matcher.deep_copy()
