"""Chooses the split and the shares for devices of given sizes."""

from collections.abc import Sequence
from dataclasses import replace

from kvpass.planning.fit import MemoryNeeds
from kvpass.planning.limits import MAX_SHARE
from kvpass.planning.placement import Placement
from kvpass.planning.shares import rounded_shares, split_by_shares

_SMALL_TOTAL = 16  # shares that add up to no more are tried first
_FINE_TOTAL = 128
_MAX_MOVES = 48
_TOLERANCE = 1.02  # smaller shares win if they leave the fullest device at most this much fuller


def _fullness_by_shares(
    needs: MemoryNeeds, placement: Placement, context: int, memory: Sequence[int]
) -> dict[Placement, float]:
    """Of the fullest device, for each placement that is tried."""
    tried: dict[Placement, list[float]] = {}

    def fullness(shares: Sequence[int]) -> list[float]:
        if (candidate := placement.on_devices(None, shares)) not in tried:
            tried[candidate] = needs.fullness(candidate, context, memory)
        return tried[candidate]

    for total in range(1, _SMALL_TOTAL + 1):
        fullness(rounded_shares(memory, total))
    # Replicated weights cost the smallest device most, so proportional shares are only a start.
    total = min(len(needs.topology.blocks), MAX_SHARE) if placement.split == "layers" else _FINE_TOTAL
    shares = [max(len(run), 1) for run in split_by_shares(total, memory)]
    for _ in range(_MAX_MOVES):
        loads = fullness(shares)
        fullest, emptiest = loads.index(max(loads)), loads.index(min(loads))
        if shares[fullest] == 1:
            break
        shares[fullest] -= 1
        shares[emptiest] += 1
    return {candidate: max(loads) for candidate, loads in tried.items()}


def best_placement(
    needs: MemoryNeeds,
    asked: Placement,
    context: int,
    memory: Sequence[int],
    splits: Sequence[str],
    *,
    keeps_shares: bool,
) -> Placement:
    """Under the first of `splits` that can fit, the shares that leave most room; or else the nearest miss."""
    if not (keeps_shares or needs.weights.known):  # the cache alone would be a poor guide
        asked, keeps_shares = asked.on_devices(None, rounded_shares(memory, _SMALL_TOTAL)), True
    misses: dict[Placement, float] = {}
    for split in [each for each in splits if asked.devices <= needs.most_devices(each)] or splits:
        placement = replace(asked, split=split)
        if keeps_shares:
            loads = {placement: max(needs.fullness(placement, context, memory))}
        else:
            loads = _fullness_by_shares(needs, placement, context, memory)
        if (least := min(loads.values())) <= 1:
            near = [each for each, load in loads.items() if load <= min(least * _TOLERANCE, 1)]
            return min(near, key=lambda each: (sum(each.device_shares), loads[each]))
        misses |= loads
    return min(misses, key=misses.__getitem__)
