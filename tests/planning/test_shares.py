"""Placement by unequal shares: properties of drawn cases, held against a search over every placement."""

import random
from fractions import Fraction
from itertools import combinations, pairwise

import pytest

from kvpass.planning.heads import MAX_TOKEN_PARTS, place_heads
from kvpass.planning.shares import lowest_terms, rounded_shares, split_by_shares
from planning.configs import LLAMA, plan_of


def drawn_cases(seed, most_share):
    draw = random.Random(seed)
    for _ in range(150):
        kv_heads, group = draw.randint(1, 6), draw.randint(1, 4)
        devices = draw.randint(1, min(kv_heads * group, 4))
        yield kv_heads * group, kv_heads, lowest_terms([draw.randint(1, most_share) for _ in range(devices)])


def costs(runs, group, shares):
    """The rules of docs/planning.md, in their order."""
    kv_heads = [run[-1] // group - run[0] // group + 1 for run in runs]
    queries = (Fraction(len(run), share) for run, share in zip(runs, shares, strict=True) if len(run) > 1)
    return max(map(Fraction, kv_heads, shares)), max(queries, default=0), sum(kv_heads)


@pytest.mark.parametrize(("seed", "most_share"), [(0, 4), (1, 9), (2, 1000)])
def test_no_placement_by_heads_is_better(seed, most_share):
    for query_heads, kv_heads, shares in drawn_cases(seed, most_share):
        shards, group = place_heads(query_heads, kv_heads, shares, "heads"), query_heads // kv_heads
        assert [head for shard in shards for head in shard.query_heads] == list(range(query_heads))
        assert all({*shard.kv_heads} == {head // group for head in shard.query_heads} for shard in shards)
        best = min(
            costs([range(*ends) for ends in pairwise([0, *cuts, query_heads])], group, shares)
            for cuts in combinations(range(1, query_heads), len(shares) - 1)
        )
        assert costs([shard.query_heads for shard in shards], group, shares) == best


@pytest.mark.parametrize(("seed", "most_share"), [(0, 4), (1, 9), (2, 1000)])
def test_by_tokens_everything_is_stored_once_and_in_proportion(seed, most_share):
    for query_heads, kv_heads, shares in drawn_cases(seed, most_share):
        shards, group = place_heads(query_heads, kv_heads, shares, "tokens"), query_heads // kv_heads
        for head in range(kv_heads):
            holders = [shard for shard in shards if head in shard.kv_heads]
            (parts,) = {shard.token_parts for shard in holders}
            assert [part for shard in holders for part in shard.parts_held] == list(range(parts))
            assert parts <= MAX_TOKEN_PARTS
        for shard, share in zip(shards, shares, strict=True):
            assert shard.query_heads == range(shard.kv_heads.start * group, shard.kv_heads.stop * group)
            one_part = Fraction(len(shard.kv_heads), kv_heads * shard.token_parts)
            excess = shard.part_count * one_part - Fraction(share, sum(shares))
            assert shard.part_count >= 1
            assert excess == 0 if sum(shares) <= MAX_TOKEN_PARTS else excess < one_part


def test_a_run_is_within_one_of_its_proportion():
    for count, _, shares in drawn_cases(3, 50):
        runs = split_by_shares(count, shares)
        assert [each for run in runs for each in run] == list(range(count))
        assert all(abs(len(r) - count * s / sum(shares)) < 1 for r, s in zip(runs, shares, strict=True))


def test_rounding_takes_the_fewest_parts_that_are_as_near():
    assert rounded_shares([101, 99, 200], 16) == (1, 1, 2)
    assert rounded_shares([1, 1000], 16) == (1, 15)
    assert rounded_shares([1, 2, 3], 2) == (1, 1, 1)


@pytest.mark.parametrize("split", ["heads", "tokens"])
def test_equal_shares_are_no_shares(tmp_path, split):
    equal, plain = (
        plan_of(tmp_path, LLAMA, split=split, **each) for each in ({"shares": "5,5"}, {"devices": 2})
    )
    assert equal.placement == plain.placement
