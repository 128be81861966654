"""The bytes that each device holds under a placement."""

from collections import Counter
from collections.abc import Sequence

from kvpass.planning.cache import cache_bytes
from kvpass.planning.heads import HeadShard, place_heads, repeated_kv_heads, split_evenly
from kvpass.planning.layer_shape import CachedLayer
from kvpass.planning.placement import Placement
from kvpass.planning.weights import Weights


def place_layer(layer: CachedLayer, placement: Placement) -> tuple[HeadShard, ...]:
    kv_heads = repeated_kv_heads(layer.query_heads, layer.kv_heads, placement.kv_repeat)
    return place_heads(layer.query_heads, kv_heads, placement.devices, placement.split)


def cache_per_device(
    layers: Sequence[CachedLayer], placement: Placement, context: int, dtypes: Sequence[str] = ()
) -> tuple[int, ...]:
    totals = [0] * placement.devices
    typed = zip(layers, dtypes or [placement.assumed_dtype] * len(layers), strict=True)
    for (layer, dtype), copies in Counter(typed).items():
        for device, shard in enumerate(place_layer(layer, placement)):
            totals[device] += copies * cache_bytes(layer, shard, context, placement.max_sequences, dtype)
    return tuple(totals)


def weights_per_device(
    weights: Weights, layers: Sequence[CachedLayer], placement: Placement
) -> tuple[int, ...]:
    totals = [weights.whole] * placement.devices
    for rows, size in weights.by_rows.items():
        for device, run in enumerate(split_evenly(rows, placement.devices)):
            totals[device] += size * len(run) / max(rows, 1)
    query_columns = sum(layer.query_heads * layer.head_elements for layer in layers)
    kv_columns = sum(layer.kv_heads * layer.head_elements for layer in layers)
    for layer, copies in Counter(layers).items():
        for device, shard in enumerate(place_layer(layer, placement)):
            # Devices that share heads and split the tokens also divide those heads' projections.
            columns = copies * layer.head_elements / shard.token_parts
            totals[device] += weights.by_query_heads * len(shard.query_heads) * columns / query_columns
            totals[device] += weights.by_kv_heads * len(shard.kv_heads) * columns / kv_columns
    return tuple(map(round, totals))
