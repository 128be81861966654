"""The bytes that each device holds under a placement."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from kvpass.cache_spec import CHUNK_TOKENS, STATE_POOL, CacheSpec, Pool, bytes_per_device
from kvpass.planning.heads import HeadShard, place_heads, repeated_kv_heads
from kvpass.planning.layer_shape import CachedLayer
from kvpass.planning.placement import Placement
from kvpass.planning.shares import split_by_shares
from kvpass.planning.stages import Block, place_blocks
from kvpass.planning.state_layers import StateLayer, state_bytes
from kvpass.planning.topology import Topology
from kvpass.planning.weights import Weights


def blocks_per_device(topology: Topology, placement: Placement) -> list[list[Block]]:
    """Under --split layers."""
    devices = place_blocks([block.first_read for block in topology.blocks], placement.device_shares)
    held: list[list[Block]] = [[] for _ in range(placement.devices)]
    for device, block in zip(devices, topology.blocks, strict=True):
        held[device].append(block)
    return held


def layers_per_device(topology: Topology, placement: Placement) -> list[list[int]]:
    if placement.split != "layers":
        return [list(range(topology.layers))] * placement.devices
    return [
        sorted({at for block in held for at in block.layers})
        for held in blocks_per_device(topology, placement)
    ]


def cache_devices(topology: Topology, placement: Placement) -> tuple[int, ...]:
    """Of each cached layer, under --split layers; otherwise empty."""
    held = blocks_per_device(topology, placement) if placement.split == "layers" else []
    return tuple(device for device, blocks in enumerate(held) for block in blocks if block.has_cache)


def on_devices(layers: Sequence[CachedLayer], devices: Sequence[int]) -> Sequence[CachedLayer]:
    """`devices` is as `cache_devices` gives it."""
    return (
        [replace(layer, device=on) for layer, on in zip(layers, devices, strict=True)] if devices else layers
    )


def state_per_device(topology: Topology, placement: Placement) -> tuple[int, ...]:
    """Of one sequence; empty without recurrent layers."""
    if placement.split != "layers" or not topology.state_layers:
        return state_bytes(topology.state_layers, placement.device_shares)
    (size,) = state_bytes(topology.state_layers[:1], (1,))
    return tuple(
        size * sum(block.has_state for block in held) for held in blocks_per_device(topology, placement)
    )


def place_layer(layer: CachedLayer, placement: Placement) -> tuple[HeadShard, ...]:
    """Split by layers, one that has no device yet is shown whole on each."""
    kv_heads = repeated_kv_heads(layer.query_heads, layer.kv_heads, placement.kv_repeat)
    shards = place_heads(layer.query_heads, kv_heads, placement.device_shares, placement.split)
    if placement.split != "layers":
        return shards
    nothing = HeadShard(range(0), range(0))
    return tuple(shards[0] if layer.device in (None, each) else nothing for each in range(placement.devices))


def cache_spec(layer: CachedLayer, shard: HeadShard, dtype: str) -> CacheSpec:
    """Of the first part of the tokens that the shard holds. Each further one has a cache like it."""
    widths = (layer.head_elements, 0) if layer.latent else (layer.key_width, layer.value_width)
    return CacheSpec(
        len(shard.kv_heads),
        *widths,
        dtype,
        layer.window or 0,
        shard.token_part,
        shard.token_parts,
        layer.chunked,
    )


def page_bytes(
    layers: Sequence[CachedLayer], state: Sequence[int], placement: Placement, dtypes: Sequence[str] = ()
) -> dict[Pool, list[int]]:
    """Of one page of each pool, on each device. `state` has those of any recurrent layers."""
    sizes: dict[Pool, list[int]] = defaultdict(lambda: [0] * placement.devices)
    typed = zip(layers, dtypes or [placement.assumed_dtype] * len(layers), strict=True)
    for (layer, dtype), copies in Counter(typed).items():
        for device, shard in enumerate(place_layer(layer, placement)):
            spec = cache_spec(layer, shard, dtype)
            sizes[spec.pool][device] += copies * shard.part_count * spec.page_bytes
    return dict(sorted(sizes.items())) | ({STATE_POOL: list(state)} if state else {})


def cache_per_device(
    layers: Sequence[CachedLayer],
    state: Sequence[int],
    placement: Placement,
    context: int,
    dtypes: Sequence[str] = (),
) -> tuple[int, ...]:
    sizes = page_bytes(layers, state, placement, dtypes)
    return bytes_per_device(
        [pool.default_pages(context, placement.max_sequences) for pool in sizes], sizes.values()
    )


def _mixer_rows(layer: StateLayer, heads: int, key_heads: int) -> int:
    """Of a recurrent layer's projections: to its convolution, to its gate, and from its result."""
    return layer.channels(heads, key_heads) + 2 * heads * layer.value_width


def _weights_by_stage(weights: Weights, topology: Topology, placement: Placement) -> tuple[int, ...]:
    """What is in no layer is on the first device. Each pass through a looped layer needs its weights."""
    totals = [
        sum(weights.by_layer.get(at, 0) for at in held) for held in layers_per_device(topology, placement)
    ]
    totals[0] += weights.total - sum(weights.by_layer.values())
    return tuple(map(round, totals))


def weights_per_device(weights: Weights, topology: Topology, placement: Placement) -> tuple[int, ...]:
    if placement.split == "layers":
        return _weights_by_stage(weights, topology, placement)
    layers, totals = topology.cached_layers, [weights.whole] * placement.devices
    for rows, size in weights.by_rows.items():
        for device, run in enumerate(split_by_shares(rows, placement.device_shares)):
            totals[device] += size * len(run) / max(rows, 1)
    for mixer, size in weights.by_mixer.items():
        for device, share in enumerate(mixer.heads_held(placement.device_shares)):
            totals[device] += (
                size * _mixer_rows(mixer, *share) / _mixer_rows(mixer, mixer.heads, mixer.key_heads)
            )
    query_columns = sum(layer.query_heads * layer.head_elements for layer in layers)
    kv_columns = sum(layer.kv_heads * layer.head_elements for layer in layers)
    for layer, copies in Counter(layers).items():
        for device, shard in enumerate(place_layer(layer, placement)):
            # Devices that share heads and split the tokens also divide those heads' projections.
            columns = copies * layer.head_elements * shard.part_count / shard.token_parts
            totals[device] += weights.by_query_heads * len(shard.query_heads) * columns / query_columns
            totals[device] += weights.by_kv_heads * len(shard.kv_heads) * columns / kv_columns
    return tuple(map(round, totals))


def working_per_device(
    weights: Weights, layers: Sequence[CachedLayer], placement: Placement, context: int
) -> tuple[int, ...]:
    """An estimate of the f32 activations of the largest call, and of a row of logits for each sequence."""
    if placement.split == "layers" and placement.devices > 1:
        alone = placement.on_devices(1)
        others = working_per_device(replace(weights, logits=0), layers, alone, context)
        return working_per_device(weights, layers, alone, context) + others * (placement.devices - 1)
    tokens, devices = min(context * placement.max_sequences, CHUNK_TOKENS), placement.devices
    rows = min(placement.max_sequences, tokens)
    # The residual, its norm and packed copies; every device's partial sums; each expert's input and output.
    common = weights.hidden * (8 + 2 * devices + 2 * weights.choices)
    placed = [(layer, place_layer(layer, placement)) for layer in set(layers)]
    sizes = []
    for device, inner in enumerate(split_by_shares(weights.inner, placement.device_shares)):
        heads = max(
            len(shards[device].query_heads) * layer.head_elements * (1 + shards[device].token_parts)
            for layer, shards in placed
        )
        sizes.append(4 * (tokens * (common + heads + 3 * len(inner)) + 2 * rows * weights.logits))
    return tuple(sizes)
