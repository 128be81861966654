"""How much cache a device is given. Nothing outside this file decides capacities."""

from kvpass.planning.heads import HeadShard
from kvpass.planning.layer_shape import CachedLayer

KV_DTYPE_BYTES = {"f16": 2, "bf16": 2, "f32": 4}


def cache_capacity(context: int, shard: HeadShard) -> int:
    """Token slots per sequence on the device that holds `shard`: no padding, and equal within a group."""
    return -(-context // shard.token_parts)


def cache_bytes(layer: CachedLayer, shard: HeadShard, context: int, sequences: int, kv_dtype: str) -> int:
    """One layer's cache on one device. A sliding layer is given the whole context, like any other."""
    slots = sequences * cache_capacity(context, shard)
    return slots * len(shard.kv_heads) * layer.head_elements * KV_DTYPE_BYTES[kv_dtype]
