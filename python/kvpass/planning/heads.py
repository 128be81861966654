"""Which heads of one attention layer go to which device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise
from math import lcm

from kvpass.errors import KVPassError
from kvpass.planning.shares import Shares, rounded_shares, runs_of_lengths, split_evenly

SPLITS = ("heads", "tokens", "layers")
# Each part costs an attention op and 32 tokens of a page, so shares are rounded to this many.
MAX_TOKEN_PARTS = 16


@dataclass(frozen=True)
class HeadShard:
    """The heads that one device attends with and caches.

    The device owns the tokens whose index % token_parts is one of `parts_held`.
    """

    query_heads: range
    kv_heads: range
    token_part: int = 0
    token_parts: int = 1
    part_count: int = 1

    @property
    def parts_held(self) -> range:
        return range(self.token_part, self.token_part + self.part_count)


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
def place_heads(query_heads: int, kv_heads: int, shares: Shares, split: str) -> tuple[HeadShard, ...]:
    """One shard per device; or, split by layers, the one of whichever device has the layer.

    Query head q attends with KV head q // (query_heads / kv_heads).
    """
    if not 1 <= kv_heads <= query_heads or query_heads % kv_heads:
        raise KVPassError(f"{kv_heads} KV heads do not divide {query_heads} query heads")
    if split == "layers":
        return (HeadShard(range(query_heads), range(kv_heads)),)
    if not 1 <= (devices := len(shares)) <= query_heads:
        raise KVPassError(
            f"cannot place {query_heads} query heads on {devices} devices: each device needs at least one, "
            f"so --devices may be 1 to {query_heads}"
        )
    if split == "heads":
        return _place_by_heads(query_heads, kv_heads, shares)
    if split == "tokens":
        return _place_by_tokens(query_heads, kv_heads, shares)
    raise KVPassError(f"--split must be one of {', '.join(SPLITS)}, not {split!r}")


def _place_by_tokens(query_heads: int, kv_heads: int, shares: Shares) -> tuple[HeadShard, ...]:
    """A group of devices ends wherever the shares so far come to a whole number of KV heads."""
    group, total = query_heads // kv_heads, sum(shares)
    ends = [
        (device, kv_heads * before // total)
        for device, before in enumerate(accumulate(shares, initial=0))
        if kv_heads * before % total == 0
    ]
    shards = []
    for (first, start), (last, stop) in pairwise(ends):
        parts = runs_of_lengths(rounded_shares(shares[first:last], MAX_TOKEN_PARTS))
        heads = range(start * group, stop * group), range(start, stop)
        shards += [HeadShard(*heads, run.start, parts[-1].stop, len(run)) for run in parts]
    return tuple(shards)


def _place_by_heads(query_heads: int, kv_heads: int, shares: Shares) -> tuple[HeadShard, ...]:
    group = query_heads // kv_heads
    if len(shares) >= kv_heads and len(set(shares)) == 1:
        runs = _runs_within_groups(group, kv_heads, len(shares))
    else:
        runs = _runs_across_groups(group, kv_heads, shares)
    return tuple(HeadShard(run, range(run[0] // group, run[-1] // group + 1)) for run in runs)


def _runs_within_groups(group: int, kv_heads: int, devices: int) -> list[range]:
    """One KV head per device: the devices are shared out among the KV heads, then each one's queries."""
    return [
        range(kv_head * group + run.start, kv_head * group + run.stop)
        for kv_head, holders in enumerate(split_evenly(devices, kv_heads))
        for run in split_evenly(group, len(holders))
    ]


def _least_limits(load: Fraction, shares: Shares, suffice: Callable[[list[int]], bool]) -> list[int]:
    """A limit for each device: share * load, and at least 1. The load is raised until they suffice."""
    while not suffice(limits := [max(load.numerator * each // load.denominator, 1) for each in shares]):
        load = min(Fraction(limit + 1, share) for share, limit in set(zip(shares, limits, strict=True)))
    return limits


def _runs_across_groups(group: int, kv_heads: int, shares: Shares) -> list[range]:
    """Several KV heads per device. A cut inside a group evens the queries out, and costs one copy."""
    query_heads, devices = group * kv_heads, len(shares)

    def furthest_stop(start: int, most_queries: int, most_kvs: int) -> int:
        return min(start + most_queries, (start // group + most_kvs) * group, query_heads)

    def furthest_cuts(most_queries: Sequence[int], most_kvs: Sequence[int]) -> list[int]:
        cuts = [0]
        for limits in zip(most_queries, most_kvs, strict=True):
            cuts.append(furthest_stop(cuts[-1], *limits))
        return cuts

    most_kv_heads = _least_limits(Fraction(1, min(shares)), shares, lambda limits: sum(limits) >= kv_heads)
    longest = _least_limits(
        Fraction(0), shares, lambda limits: furthest_cuts(limits, most_kv_heads)[-1] == query_heads
    )
    reach = furthest_cuts(longest[::-1], most_kv_heads[::-1])  # what the last devices can cover
    scale = lcm(*shares)

    # For each place where the devices so far can end: (copies, unevenness, their cuts).
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, (0,))}
    for device, share in enumerate(shares):
        remaining = devices - 1 - device
        earliest = query_heads - reach[remaining]
        following: dict[int, tuple[int, int, tuple[int, ...]]] = {}
        for start, (copies, unevenness, cuts) in sorted(best.items()):
            latest = min(
                furthest_stop(start, longest[device], most_kv_heads[device]), query_heads - remaining
            )
            for stop in range(max(start + 1, earliest), latest + 1):
                cost = (copies + (stop % group != 0), unevenness + (stop - start) ** 2 * scale // share)
                if stop not in following or cost <= following[stop][:2]:  # on a tie, longer runs first
                    following[stop] = (*cost, (*cuts, stop))
        best = following
    return [range(start, stop) for start, stop in pairwise(best[query_heads][2])]
