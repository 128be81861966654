"""Divides a count among devices, in proportion to their shares."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from math import gcd
from typing import TypeVar

Shares = tuple[int, ...]  # one for each device
Device = TypeVar("Device", bound=int | None)


def lowest_terms(shares: Sequence[int]) -> Shares:
    divisor = gcd(*shares)
    return tuple(share // divisor for share in shares)


def format_shares(shares: Sequence[int]) -> str:
    return ",".join(map(str, shares))


def runs_of_lengths(lengths: Sequence[int]) -> tuple[range, ...]:
    return tuple(range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0)))


def split_by_shares(count: int, shares: Sequence[int]) -> tuple[range, ...]:
    """Cuts range(count) into runs, by largest remainder; earlier ones win ties. Some may be empty."""
    total = sum(shares)
    lengths = [count * share // total for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda at: -(count * shares[at] % total))
    for at in by_remainder[: count - sum(lengths)]:
        lengths[at] += 1
    return runs_of_lengths(lengths)


def split_evenly(count: int, parts: int) -> tuple[range, ...]:
    """Longer runs come first."""
    return split_by_shares(count, [1] * parts)


def split_among(count: int, devices: Sequence[Device]) -> dict[Device, range]:
    """A device's share is how often it is listed. Those that get nothing are left out."""
    shares = Counter(devices)
    runs = split_by_shares(count, list(shares.values()))
    return {device: run for device, run in zip(shares, runs, strict=True) if run}


def listed_by_share(shares: Sequence[int]) -> list[int]:
    """The devices, as `split_among` takes them."""
    return [device for device, share in enumerate(shares) for _ in range(share)]


def rounded_shares(shares: Sequence[int], most: int) -> Shares:
    """The nearest that add up to at most `most`, or to one each: no device's part grows more than it must."""
    if sum(exact := lowest_terms(shares)) <= most:
        return exact
    candidates = [[1] * len(shares)]
    while sum(last := candidates[-1]) < most:
        grown = min(range(len(shares)), key=lambda at: Fraction(last[at] + 1, shares[at]))
        candidates.append([each + (at == grown) for at, each in enumerate(last)])
    return lowest_terms(min(candidates, key=lambda each: max(map(Fraction, each, shares)) / sum(each)))
