"""Gives each attention op a paged cache of the KV heads that it has.

    kvpass.attention(%q, %k, %v, %indices)
    =>  %written = kvpass.write_cache(%indices, %slots, %k, %v) {cache}
        kvpass.attention(%q, %indices, %slots, %written) {cache}

The first stores each token where its slot's page table says, and the second attends up to the token's index.
With `rings`, a sliding layer holds only its window's pages. An op's own `cache_dtype` overrides `kv_dtype`.
An op with `reads_layer` gets no write, and reads that layer's cache.
"""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import ClassVar

from iree.compiler import ir

from kvpass.cache_spec import CacheSpec, pools_of
from kvpass.cache_types import STORAGE
from kvpass.ir.attention import ATTENTION, Attention, decoder_function
from kvpass.ir.builder import Builder, device_of
from kvpass.ir.cache import Cache, CacheSizes, CacheWrite
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import ops_in, produced_by
from kvpass.ir.signature import ensure_argument
from kvpass.ir.tensors import type_of
from kvpass.passes.analysis.position_tables import check_position_tables
from kvpass.passes.analysis.token_locality import check_token_locality
from kvpass.planning.placement import Placement, check_choice

log = logging.getLogger(__name__)


def _slots_for(indices: ir.Value, slots: ir.Value, builder: Builder) -> ir.Value:
    """The slots of the tokens in `indices`. After inject-rows, a layer without a write may have fewer."""
    rows = produced_by(indices, "aten.index_select")
    return builder.aten("index_select", type_of(slots), slots, 0, rows.operands[2]) if rows else slots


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
        check_token_locality(function)
        check_position_tables(function, self.context)
        if any(Attention.read(op).cache for op in ops):
            return
        slots, placed = ensure_argument(function, "slots"), []
        # By device and layer; then by part of the tokens, of which a device may hold several.
        writes: defaultdict[tuple[int, int], dict[int, tuple[Cache, ir.Value]]] = defaultdict(dict)
        for op in ops:
            attention, device = Attention.read(op), device_of(op) or 0
            if (layer := attention.reads_layer) is None:
                layer = sum(on == device for on, _ in writes) if attention.layer is None else attention.layer
                own = writes[device, layer]
                cache = Cache(f"cache.{layer}" + f".{len(own)}" * bool(own), self._spec_of(attention))
                value = None if attention.latent else attention.value
                write = CacheWrite(cache, attention.indices, slots, attention.key, value)
                own[attention.token_part] = cache, write.build(Builder(op))
                placed.append((device, cache.spec))
            if attention.token_part not in (own := writes[device, layer]):
                raise RefusalError(op, f"attention reads layer {layer}, which has no cache before it")
            cache, written = own[attention.token_part]
            own_slots = _slots_for(attention.indices, slots, Builder(op))
            cached = replace(attention, key=None, value=None, cache=cache, slots=own_slots, written=written)
            replace(cached, cache_dtype=None, layer=None).replace(op)
        pools = tuple(pools_of(spec for _, spec in placed))
        CacheSizes(self.context, self.max_sequences, pools).attach(module)
        sizes = Counter[int]()
        for device, spec in placed:
            sizes[device] += spec.page_bytes * spec.pool.default_pages(self.context, self.max_sequences)
        per_device = " + ".join(f"{size:,}" for _, size in sorted(sizes.items()))
        log.debug("%s: %d caches, %s bytes", self.name, len(placed), per_device)

    def _spec_of(self, attention: Attention) -> CacheSpec:
        return CacheSpec(
            attention.kv_heads,
            attention.key_width,
            0 if attention.latent else attention.value_width,
            attention.cache_dtype or self.kv_dtype,
            (attention.window or 0) if self.rings else 0,
            attention.token_part,
            attention.token_parts,
            attention.chunked and self.rings,
        )
