"""Holds a plan against the memory of one device."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import partial
from math import ceil
from operator import le

from kvpass.cache_spec import bytes_per_device, pages_within
from kvpass.cache_types import STORAGE
from kvpass.planning.footprint import cache_per_device, page_bytes, weights_per_device
from kvpass.planning.layer_shape import CachedLayer
from kvpass.planning.limits import MAX_CONTEXT
from kvpass.planning.placement import Placement
from kvpass.planning.state_layers import state_bytes
from kvpass.planning.topology import Topology
from kvpass.planning.weights import Weights


@dataclass(frozen=True)
class Fit:
    """Where the weights are unknown, everything here counts the cache alone."""

    memory_bytes: int
    needed_bytes: int  # on the fullest device
    fits: bool | None  # None: the cache does, and the weights are unknown
    longest_context: int  # on the plan's devices; 0 if not even one token fits
    fewest_devices: int | None  # at the plan's context; None if no number would do
    tokens_in_all: int  # of all sequences together, if the cache takes the memory that the weights leave


def check_fit(topology: Topology, weights: Weights, placement: Placement, context: int, memory: int) -> Fit:
    layers, state = topology.cached_layers, partial(state_bytes, topology.state_layers)

    def fullest(candidate: Placement, tokens: int) -> int:
        caches = cache_per_device(layers, state(candidate.device_shares), candidate, tokens)
        return max(map(sum, zip(caches, weights_per_device(weights, layers, candidate), strict=True)))

    # More devices can mean a fuller one (under --split tokens, by rounding), so each count is tried in turn.
    counts = range(1, min(layer.query_heads for layer in layers) + 1)
    candidates = (placement.on_devices(devices) for devices in counts)
    shapes = Counter(layers)
    hopeful = (c for c in candidates if _least_possible(shapes, weights, c, context) <= memory + 1)
    needed, sizes = fullest(placement, context), page_bytes(layers, state(placement.device_shares), placement)
    spare = [memory - each for each in weights_per_device(weights, layers, placement)]

    def fit(pages: list[int]) -> bool:
        return all(map(le, bytes_per_device(pages, sizes.values()), spare))

    return Fit(
        memory_bytes=memory,
        needed_bytes=needed,
        fits=False if needed > memory else (weights.known or None),
        longest_context=bisect_right(range(1, MAX_CONTEXT + 1), memory, key=lambda n: fullest(placement, n)),
        fewest_devices=next((c.devices for c in hopeful if fullest(c, context) <= memory), None),
        tokens_in_all=pages_within(list(sizes), context, placement.max_sequences, fit)[0],
    )


def _least_possible(
    shapes: Counter[CachedLayer], weights: Weights, placement: Placement, context: int
) -> float:
    """A floor under the fullest device's bytes. It rules most counts out without placing any heads."""
    devices, by_heads = placement.devices, placement.split == "heads"
    average = peak = 0.0
    for layer, copies in shapes.items():
        kv_heads = layer.kv_heads * placement.kv_repeat
        tokens = copies * min(context, layer.window or context) * placement.max_sequences
        one_head = tokens * layer.head_elements * STORAGE[placement.assumed_dtype].itemsize
        average += one_head * max(kv_heads / devices, 1 if by_heads else 0)
        peak = max(peak, one_head * ceil(kv_heads / devices) if by_heads else 0)
    return weights.whole + max(average + (weights.total - weights.whole) / devices, peak)
