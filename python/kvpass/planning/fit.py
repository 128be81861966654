"""Checks whether a plan fits the memory of its devices."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from operator import le, sub, truediv

from kvpass.cache_spec import bytes_per_device, pages_within
from kvpass.cache_types import STORAGE
from kvpass.planning.footprint import (
    cache_devices,
    cache_per_device,
    on_devices,
    page_bytes,
    state_per_device,
    weights_per_device,
    working_per_device,
)
from kvpass.planning.heads import SPLITS
from kvpass.planning.layer_shape import CachedLayer
from kvpass.planning.limits import MAX_CONTEXT
from kvpass.planning.placement import Placement
from kvpass.planning.stages import possible_starts
from kvpass.planning.topology import Topology
from kvpass.planning.weights import Weights


@dataclass(frozen=True)
class Fit:
    """Where the weights are unknown, they and most of the working memory are left out."""

    memory_bytes: int  # of the fullest device, which is the one with the smallest part of its memory left
    needed_bytes: int  # on that device
    fits: bool | None  # None: the cache does, and the weights are unknown
    longest_context: int  # on the plan's devices; 0 if not even one token fits
    fewest_devices: int | None  # equal ones, at the plan's context; None if none would do, or sizes differ
    tokens_in_all: int  # of all sequences together, if the cache takes the memory that is left
    memory_per_device: list[int]
    better_splits: dict[str, int]  # those that need fewer equal devices, and how many


@dataclass(frozen=True)
class MemoryNeeds:
    """The memory that a model needs, under any placement."""

    topology: Topology
    weights: Weights

    def layers(self, placement: Placement) -> Sequence[CachedLayer]:
        return on_devices(self.topology.cached_layers, cache_devices(self.topology, placement))

    def beside_cache(self, placement: Placement, context: int) -> list[int]:
        layers = self.topology.cached_layers
        held = weights_per_device(self.weights, self.topology, placement)
        return list(
            map(sum, zip(held, working_per_device(self.weights, layers, placement, context), strict=True))
        )

    def per_device(self, placement: Placement, context: int) -> list[int]:
        state = state_per_device(self.topology, placement)
        caches = cache_per_device(self.layers(placement), state, placement, context)
        return list(map(sum, zip(caches, self.beside_cache(placement, context), strict=True)))

    def fullness(self, placement: Placement, context: int, memory: Sequence[int]) -> list[float]:
        return list(map(truediv, self.per_device(placement, context), memory))

    def most_devices(self, split: str) -> int:
        if split == "layers":
            return len(possible_starts([block.first_read for block in self.topology.blocks]))
        return min(layer.query_heads for layer in self.topology.cached_layers)

    def fewest_devices(self, placement: Placement, context: int, memory: int) -> int | None:
        # More devices can mean a fuller one (under --split tokens, by rounding), so each count is tried.
        shapes = Counter(self.topology.cached_layers)
        for devices in range(1, self.most_devices(placement.split) + 1):
            candidate = placement.on_devices(devices)
            may_fit = _lower_bound(shapes, self.weights, candidate, context) <= memory + 1
            if may_fit and max(self.per_device(candidate, context)) <= memory:
                return devices
        return None


def check_fit(needs: MemoryNeeds, placement: Placement, context: int, memory: Sequence[int]) -> Fit:
    """`memory` is each device's."""
    topology, needed = needs.topology, needs.per_device(placement, context)
    fullest = max(range(placement.devices), key=lambda device: needed[device] / memory[device])
    state = state_per_device(topology, placement)
    sizes = page_bytes(needs.layers(placement), state, placement)
    spare = list(map(sub, memory, needs.beside_cache(placement, context)))

    def is_too_long(tokens: int) -> bool:
        return not all(map(le, needs.per_device(placement, tokens), memory))

    def fit(pages: list[int]) -> bool:
        return all(map(le, bytes_per_device(pages, sizes.values()), spare))

    counts = {
        split: count
        for split in SPLITS
        if len(set(memory)) == 1
        and (count := needs.fewest_devices(replace(placement, split=split), context, memory[0]))
    }
    fewest = counts.get(placement.split)
    return Fit(
        memory_bytes=memory[fullest],
        needed_bytes=needed[fullest],
        fits=False if is_too_long(context) else (needs.weights.known or None),
        longest_context=bisect_left(range(1, MAX_CONTEXT + 1), True, key=is_too_long),
        fewest_devices=fewest,
        tokens_in_all=pages_within(list(sizes), context, placement.max_sequences, fit)[0],
        memory_per_device=list(memory),
        better_splits={split: count for split, count in counts.items() if fewest is None or count < fewest},
    )


def _lower_bound(shapes: Counter[CachedLayer], weights: Weights, placement: Placement, context: int) -> float:
    """On the fullest device's bytes. It rules most counts out without placing any heads."""
    devices, by_heads = placement.devices, placement.split == "heads"
    average = peak = 0.0
    for layer, copies in shapes.items():
        kv_heads = layer.kv_heads * placement.kv_repeat
        tokens = copies * min(context, layer.window or context) * placement.max_sequences
        one_head = tokens * layer.head_elements * STORAGE[placement.assumed_dtype].itemsize
        average += one_head * max(kv_heads / devices, 1 if by_heads else 0)
        peak = max(peak, one_head * ceil(kv_heads / devices) if by_heads else 0)
    whole = 0 if placement.split == "layers" else weights.whole
    return whole + max(average + (weights.total - whole) / devices, peak)
