"""Which heads of one attention layer go to which device."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import gcd

from kvpass.errors import KVPassError

SPLITS = ("heads", "tokens")


@dataclass(frozen=True)
class HeadShard:
    """The heads that one device attends with and caches.

    The device owns the tokens whose index % token_parts == token_part.
    """

    query_heads: range
    kv_heads: range
    token_part: int = 0
    token_parts: int = 1


def split_evenly(count: int, parts: int) -> tuple[range, ...]:
    """Cuts range(count) into consecutive runs, longer ones first. Some are empty if count < parts."""
    size, longer = divmod(count, parts)
    cuts = [part * size + min(part, longer) for part in range(parts + 1)]
    return tuple(range(start, stop) for start, stop in pairwise(cuts))


def repeated_kv_heads(query_heads: int, kv_heads: int, repeat: int) -> int:
    """The KV heads after --kv-repeat. They must still divide the query heads."""
    group = query_heads // kv_heads
    factors = [factor for factor in range(1, group + 1) if group % factor == 0]
    if repeat not in factors:
        raise KVPassError(
            f"--kv-repeat {repeat} does not fit {query_heads} query heads on {kv_heads} KV heads; "
            f"the factors that fit are {', '.join(map(str, factors))}"
        )
    return kv_heads * repeat


@lru_cache(maxsize=256)  # most models repeat one shape in every layer
def place_heads(query_heads: int, kv_heads: int, devices: int, split: str) -> tuple[HeadShard, ...]:
    """One shard per device. Query head q attends with KV head q // (query_heads / kv_heads)."""
    if not 1 <= kv_heads <= query_heads or query_heads % kv_heads:
        raise KVPassError(f"{kv_heads} KV heads do not divide {query_heads} query heads")
    if not 1 <= devices <= query_heads:
        raise KVPassError(
            f"cannot place {query_heads} query heads on {devices} devices: each device needs at least one, "
            f"so --devices may be 1 to {query_heads}"
        )
    if split == "heads":
        return _place_by_heads(query_heads, kv_heads, devices)
    if split == "tokens":
        return _place_by_tokens(query_heads, kv_heads, devices)
    raise KVPassError(f"--split must be one of {', '.join(SPLITS)}, not {split!r}")


def _place_by_tokens(query_heads: int, kv_heads: int, devices: int) -> tuple[HeadShard, ...]:
    groups = gcd(kv_heads, devices)
    parts = devices // groups
    return tuple(
        HeadShard(queries, kvs, part, parts)
        for queries, kvs in zip(
            split_evenly(query_heads, groups), split_evenly(kv_heads, groups), strict=True
        )
        for part in range(parts)
    )


def _place_by_heads(query_heads: int, kv_heads: int, devices: int) -> tuple[HeadShard, ...]:
    group = query_heads // kv_heads
    if devices >= kv_heads:
        runs = _runs_within_groups(group, kv_heads, devices)
    else:
        runs = _runs_across_groups(group, kv_heads, devices)
    return tuple(HeadShard(run, range(run[0] // group, run[-1] // group + 1)) for run in runs)


def _runs_within_groups(group: int, kv_heads: int, devices: int) -> list[range]:
    """One KV head per device: the devices are shared out among the KV heads, then each one's queries."""
    return [
        range(kv_head * group + run.start, kv_head * group + run.stop)
        for kv_head, holders in enumerate(split_evenly(devices, kv_heads))
        for run in split_evenly(group, len(holders))
    ]


def _runs_across_groups(group: int, kv_heads: int, devices: int) -> list[range]:
    """Several KV heads per device. A cut inside a group evens the queries out, and costs one copy."""
    query_heads = group * kv_heads
    most_kv_heads = -(-kv_heads // devices)

    def furthest_stop(start: int, longest: int) -> int:
        return min(start + longest, (start // group + most_kv_heads) * group, query_heads)

    def furthest_cuts(longest: int) -> list[int]:
        cuts = [0]
        for _ in range(devices):
            cuts.append(furthest_stop(cuts[-1], longest))
        return cuts

    longest = -(-query_heads // devices)
    while (reach := furthest_cuts(longest))[-1] < query_heads:
        longest += 1

    # For each place where the devices so far can end: (copies, unevenness, their cuts).
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, (0,))}
    for remaining in reversed(range(devices)):
        # The problem reads the same from either end, so `reach` also bounds what the rest can cover.
        earliest = query_heads - reach[remaining]
        following: dict[int, tuple[int, int, tuple[int, ...]]] = {}
        for start, (copies, unevenness, cuts) in sorted(best.items()):
            for stop in range(max(start + 1, earliest), furthest_stop(start, longest) + 1):
                cost = (copies + (stop % group != 0), unevenness + (stop - start) ** 2)
                if stop not in following or cost <= following[stop][:2]:  # on a tie, longer runs first
                    following[stop] = (*cost, (*cuts, stop))
        best = following
    return [range(start, stop) for start, stop in pairwise(best[query_heads][2])]
