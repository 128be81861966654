"""Compiles grammars for one vocabulary, with llguidance."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

from kvpass.errors import KVPassError
from kvpass.runtime.decoding.constraint import refusal_of
from kvpass.runtime.text.grammar_size import check_size

_SPECIAL = b"\xff"  # llguidance's prefix for a token that no text matches
# llguidance recurses along a chain of rules or references, and a long one would overflow a usual stack.
_STACK_BYTES, _STACK_LOCK = 2**28, threading.Lock()
_CACHED_GRAMMARS = 4  # several answers to a prompt share one, while other threads compile theirs


class _Vocabulary:
    """As llguidance's `TokenizerWrapper` takes it."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        # llguidance gets a dummy end token. The model may have several or none, so `Constraint` has those.
        self.tokens, self.eos_token_id = [*tokens, _SPECIAL + b"<end>"], len(tokens)

    def __call__(self, text: bytes) -> list[int]:
        """llguidance calls this only to encode forced text, which our grammars turn off."""
        return []


class Matchers:
    def __init__(self, tokens: list[bytes], marks: dict[str, int]) -> None:
        """The `marks` are tokens that a grammar can name, and that are never part of a text."""
        import llguidance  # here, as only a constraint needs it

        special = set(marks.values())
        tokens = [_SPECIAL + each if at in special else each for at, each in enumerate(tokens)]
        tokens = [each if at in special or each[:1] != _SPECIAL else b"" for at, each in enumerate(tokens)]
        vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokens)))
        # From a grammar to its matcher, which is shared: copy it to use it.
        self.compile = lru_cache(_CACHED_GRAMMARS)(partial(_on_a_deep_stack, vocabulary))


def _on_a_deep_stack(vocabulary: Any, grammar: str) -> Any:
    check_size(grammar)
    with ThreadPoolExecutor(1) as thread, _STACK_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            compiling = thread.submit(_compile, vocabulary, grammar)
        finally:
            threading.stack_size(usual)
    return compiling.result()


def _compile(vocabulary: Any, grammar: str) -> Any:
    import llguidance

    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some faults show only now
    # A warning says that some of a schema would be ignored.
    if reason := refusal_of(matcher) or " ".join(matcher.get_grammar_warnings())[:300]:
        raise KVPassError(f"the schema, regex or grammar cannot be used: {reason}")
    return matcher
