"""Limits every attention layer to a sliding window, so that the cache stops growing with the context.

    kvpass.attention(%q, %k, %v, %indices) {causal}    =>    the same {causal, window = 256}

This is a pass plugin, for `kvpass-opt` and `kvpass export`; docs/compiler.md has the commands. Beyond the
window, the result is another model's.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from iree.compiler import ir

from kvpass import KVPassError
from kvpass.rewrite import Attention, RefusalError, attention_ops, decoder_function


@dataclass(frozen=True)
class SlidingWindow:
    name: ClassVar[str] = "sliding-window"
    tokens: int = 256  # that each token sees, itself included

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise KVPassError(f"a window needs at least one token, not {self.tokens}")

    def run(self, module: ir.Operation) -> None:
        decoder_function(module)  # refuses IR whose attention has not been raised
        found = [(op, Attention.read(op)) for op in attention_ops(module)]
        for op, attention in found:
            if attention.indices is None or attention.cache:
                raise RefusalError(op, "run sliding-window between inject-causal-mask and inject-kv-cache")
            if attention.chunked:
                raise RefusalError(op, "chunked attention cannot have a sliding window too")
        for op, attention in found:
            replace(attention, window=min(attention.window or self.tokens, self.tokens)).replace(op)
