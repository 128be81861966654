"""Gives each attention op a cache of the KV heads that it has.

    kvpass.attention(%q, %k, %v, %indices)
    =>  kvpass.attention(%q, %k, %v, %indices, %slots) {cache = {name, slots, capacity, dtype}}

The op then stores each token's key and value at its index in its slot, and attends to that slot up to there.
With `rings`, a sliding layer keeps only its window and a slack, and a call may bring only slack + 1 tokens.
An op's own `cache_dtype` goes before `kv_dtype`.
"""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from typing import ClassVar

from iree.compiler import ir

from kvpass.cache_types import STORAGE
from kvpass.ir.attention import ATTENTION, Attention, Cache, decoder_function
from kvpass.ir.builder import device_of
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import literal, name_of, ops_in
from kvpass.ir.signature import ensure_argument, find_argument
from kvpass.ir.tensors import carries_tokens, shape_of
from kvpass.passes.lengths import known_at
from kvpass.passes.token_locality import check_token_locality
from kvpass.planning.cache import cache_capacity, tokens_kept
from kvpass.planning.placement import Placement, check_choice

log = logging.getLogger(__name__)


def _check_position_tables(function: ir.Operation, context: int) -> None:
    """A table of positions ends somewhere, and generated code would read on past it."""
    positions = find_argument(function, "positions")
    for op in ops_in(function, "aten.embedding", "aten.index_select") if positions is not None else ():
        is_embedding = name_of(op) == "aten.embedding"
        ids, axis = (op.operands[1], 0) if is_embedding else (op.operands[2], literal(op.operands[1]))
        if not carries_tokens(ids) or carries_tokens(op.operands[0]):
            continue
        try:
            last_row = int(evaluate(ids, known_at(function, context)).max())
        except RefusalError:
            continue  # it looks up something other than positions
        if (excess := last_row + 1 - shape_of(op.operands[0])[axis]) > 0:
            limit = context - excess
            raise RefusalError(
                op, f"the model has learned only {limit} positions; use --context {limit} or less"
            )


def check_cacheable(function: ir.Operation, context: int) -> None:
    check_token_locality(function)
    _check_position_tables(function, context)


@dataclass(frozen=True)
class InjectKVCache:
    name: ClassVar[str] = "inject-kv-cache"
    context: int = 4096
    max_sequences: int = 1
    kv_dtype: str = "f16"
    rings: bool = False

    def __post_init__(self) -> None:
        Placement(context=self.context, max_sequences=self.max_sequences)
        check_choice("--kv-dtype", self.kv_dtype, tuple(STORAGE))

    def run(self, module: ir.Operation) -> None:
        function = decoder_function(module)
        ops = ops_in(function, ATTENTION)
        for op in ops:
            attention = Attention.read(op)
            if attention.indices is None:
                raise RefusalError(op, "attention is not known to be causal; run inject-causal-mask first")
            if (attention.checked_length or self.context) < self.context:
                raise RefusalError(
                    op,
                    f"the mask was checked only up to {attention.checked_length} tokens; "
                    f"give inject-causal-mask context={self.context} too",
                )
        check_cacheable(function, self.context)
        slots = ensure_argument(function, "slots")
        layers: Counter[int] = Counter()
        sizes: Counter[int] = Counter()
        for op in ops:
            attention, device = Attention.read(op), device_of(op) or 0
            if attention.cache is None:
                window = attention.window if self.rings else None
                capacity = cache_capacity(self.context, window, attention.token_parts)
                is_ring = tokens_kept(self.context, window) < self.context
                dtype = attention.cache_dtype or self.kv_dtype
                cache = Cache(f"cache.{layers[device]}", self.max_sequences, capacity, dtype, is_ring)
                attention = replace(attention, cache=cache, slots=slots, cache_dtype=None)
                attention.replace(op)
            layers[device] += 1
            sizes[device] += attention.cache_bytes
        per_device = " + ".join(f"{size:,}" for _, size in sorted(sizes.items()))
        log.info("%s: %d caches, %s bytes", self.name, len(ops), per_device)
