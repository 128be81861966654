"""Copies KV heads, by a factor or as far as a number of devices needs.

    %k = linear %x, %w, %b                     %k = linear %x, (select %w, rows), (select %b, rows)
    attention {head_map = [0, 0, 1, 1]}   =>   attention {head_map = [0, 1, 2, 3], kv_repeat = 2}

The heads come in the order 0, 0, 1, 1. The factor counts from `original_kv_heads`, so a second run changes
nothing.
"""

import logging
from dataclasses import dataclass, replace
from typing import ClassVar

from iree.compiler import ir

from kvpass.errors import KVPassError
from kvpass.ir.attention import ATTENTION, Attention, decoder_function
from kvpass.ir.devices import device_count
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import ops_in
from kvpass.passes.sharding.selection import Selector
from kvpass.planning.heads import place_heads, repeated_kv_heads
from kvpass.planning.placement import Placement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplicateKVHeads:
    name: ClassVar[str] = "replicate-kv-heads"
    repeat: int = 1
    devices: int = 1
    split: str = "heads"
    shares: str = ""

    def __post_init__(self) -> None:
        self._placement()

    def _placement(self) -> Placement:
        devices = None if self.shares and self.devices == 1 else self.devices
        return Placement(kv_repeat=self.repeat, split=self.split).on_devices(devices, self.shares or None)

    def run(self, module: ir.Operation) -> None:
        ops = ops_in(decoder_function(module), ATTENTION)
        if device_count(module) > 1:
            if (self.repeat, self._placement().devices) != (
                Attention.read(ops[0]).kv_repeat,
                device_count(module),
            ):
                raise RefusalError(ops[0], "the module is already sharded; replicate KV heads before `shard`")
            return
        head_maps = [self._head_map(op) for op in ops]
        if any(Attention.read(op).cache for op in ops):
            if head_maps != [Attention.read(op).head_map for op in ops]:
                raise RefusalError(
                    ops[0], "attention has a cache already; replicate KV heads before inject-kv-cache"
                )
            return
        changes: set[str] = set()
        obstacles: set[str] = set()
        for op, head_map in zip(ops, head_maps, strict=True):
            attention, selector = Attention.read(op), Selector(op)
            sources = [attention.head_map[head_map.index(head)] for head in range(head_map[-1] + 1)]
            changes.add(f"{attention.kv_heads} -> {len(sources)}")
            key, value = (selector.select(heads, 1, sources) for heads in (attention.key, attention.value))
            replace(attention, key=key, value=value, head_map=head_map, kv_repeat=self.repeat).replace(op)
            obstacles |= selector.obstacles
        log.debug("%s: KV heads %s in %d blocks", self.name, ", ".join(sorted(changes)), len(ops))
        for obstacle in sorted(obstacles):
            log.info("%s: heads are copied after %s, not in the weights", self.name, obstacle)

    def _head_map(self, op: ir.Operation) -> tuple[int, ...]:
        """Numbers the KV heads device by device, so that a head on two devices becomes two heads."""
        attention = Attention.read(op)
        queries, original = attention.query_heads, attention.original_kv_heads
        try:
            kv_heads = repeated_kv_heads(queries, original, self.repeat)
            shards = place_heads(queries, kv_heads, self._placement().device_shares, self.split)
        except KVPassError as error:
            raise RefusalError(op, str(error)) from error
        if attention.latent and kv_heads == attention.kv_heads == 1:
            return attention.head_map  # each device computes the latent for itself
        head_map: list[int] = []
        for shard in shards:
            if shard.token_part == 0:
                offset = (head_map[-1] + 1 if head_map else 0) - shard.kv_heads.start
                head_map += [head * kv_heads // queries + offset for head in shard.query_heads]
        if len(set(zip(head_map, attention.head_map, strict=True))) > max(
            head_map[-1] + 1, attention.kv_heads
        ):
            raise RefusalError(op, "the query heads do not share their KV heads in equal groups")
        return tuple(head_map)
