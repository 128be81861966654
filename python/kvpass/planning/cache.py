"""How much cache a device is given. Nothing outside this file decides capacities."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvpass.cache_types import SCALED_COLUMNS, STORAGE

if TYPE_CHECKING:  # every command imports this file
    from kvpass.planning.heads import HeadShard
    from kvpass.planning.layer_shape import CachedLayer


def stored_width(width: int, kv_dtype: str) -> int:
    """In int8, a key or value ends with the two bytes of a bf16 scale for each SCALED_COLUMNS."""
    return width + 2 * -(-width // SCALED_COLUMNS) if kv_dtype == "int8" else width


def head_bytes(layer: CachedLayer, kv_dtype: str) -> int:
    """Of one token."""
    widths = [layer.head_elements] if layer.latent else [layer.key_width, layer.value_width]
    return sum(stored_width(width, kv_dtype) for width in widths) * STORAGE[kv_dtype].itemsize


def ring_slack(window: int) -> int:
    """A call stores all its tokens before any attends, so a ring needs room for them beyond the window."""
    return min(max(window // 4, 16), 256)


def tokens_kept(context: int, window: int | None) -> int:
    """Of one sequence, by all devices together. Fewer than the context makes the cache a ring."""
    return context if window is None else min(context, window + ring_slack(window))


def cache_capacity(context: int, window: int | None, token_parts: int) -> int:
    """Token slots per sequence on each of the devices that share the tokens."""
    return -(-tokens_kept(context, window) // token_parts)


def cache_bytes(layer: CachedLayer, shard: HeadShard, context: int, sequences: int, kv_dtype: str) -> int:
    """One layer's cache on one device."""
    slots = sequences * cache_capacity(context, layer.window, shard.token_parts)
    return slots * len(shard.kv_heads) * head_bytes(layer, kv_dtype)
