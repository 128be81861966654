"""How much cache a device is given. Nothing outside this file decides capacities."""

from kvpass.planning.heads import HeadShard

KV_DTYPE_BYTES = {"f16": 2, "bf16": 2, "f32": 4}


def cache_capacity(context: int, shard: HeadShard) -> int:
    """Token slots per sequence on the device that holds `shard`: no padding, and equal within a group."""
    return -(-context // shard.token_parts)
