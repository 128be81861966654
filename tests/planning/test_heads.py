"""The placement rules, as properties held against a search over every possible placement."""

from functools import cache
from math import ceil, gcd

import pytest

from kvpass import KVPassError
from kvpass.planning.heads import place_heads, repeated_kv_heads
from kvpass.planning.shares import split_evenly


def head_counts(query_counts):
    return [(q, k) for q in query_counts for k in range(1, q + 1) if q % k == 0]


def best_possible(query_heads, kv_heads, devices):
    """(most query heads, KV heads stored) of the best runs that each hold at most ceil(K/D) KV heads."""
    for longest in range(ceil(query_heads / devices), query_heads + 1):
        stored = least_stored(query_heads, kv_heads, ceil(kv_heads / devices), longest)[devices]
        if stored is not None:
            return longest, stored
    raise AssertionError("no placement exists")


@cache
def least_stored(query_heads, kv_heads, most_kv_heads, longest):
    """For each number of runs, the fewest KV heads stored by runs that cover all query heads."""
    group = query_heads // kv_heads
    reached, answers = {0: 0}, [None]
    for _ in range(query_heads):
        following = {}
        for start, stored in reached.items():
            for stop in range(start + 1, min(start + longest, query_heads) + 1):
                held = (stop - 1) // group - start // group + 1
                if held > most_kv_heads:
                    break
                following[stop] = min(following.get(stop, stored + held), stored + held)
        reached = following
        answers.append(reached.get(query_heads))
    return answers


def check_split_by_heads(query_heads, kv_heads, devices):
    shards = place_heads(query_heads, kv_heads, (1,) * devices, "heads")
    group = query_heads // kv_heads
    assert len(shards) == devices
    assert [q for shard in shards for q in shard.query_heads] == list(range(query_heads))
    for shard in shards:
        assert shard.query_heads
        assert set(shard.kv_heads) == {q // group for q in shard.query_heads}
        assert (shard.token_part, shard.token_parts) == (0, 1)
    assert max(len(shard.kv_heads) for shard in shards) == ceil(kv_heads / devices)
    busiest, stored = max(len(s.query_heads) for s in shards), sum(len(s.kv_heads) for s in shards)
    assert (busiest, stored) == best_possible(query_heads, kv_heads, devices)


def check_split_by_tokens(query_heads, kv_heads, devices):
    shards = place_heads(query_heads, kv_heads, (1,) * devices, "tokens")
    group, parts = query_heads // kv_heads, devices // gcd(kv_heads, devices)
    assert len(shards) == devices
    owned = [(head, shard.token_part) for shard in shards for head in shard.kv_heads]
    assert sorted(owned) == [(head, part) for head in range(kv_heads) for part in range(parts)]
    for device, shard in enumerate(shards):
        assert (shard.token_part, shard.token_parts) == (device % parts, parts)
        assert len(shard.kv_heads) * devices == kv_heads * parts
        assert shard.kv_heads == shards[device - shard.token_part].kv_heads
        assert shard.query_heads == range(shard.kv_heads.start * group, shard.kv_heads.stop * group)


@pytest.mark.parametrize("check", [check_split_by_heads, check_split_by_tokens])
@pytest.mark.parametrize(
    "query_counts",
    [
        pytest.param([*range(1, 41), 64, 71], id="common"),
        pytest.param(range(41, 129), id="to-128", marks=pytest.mark.full),
    ],
)
def test_every_shape_follows_the_rules(check, query_counts):
    for query_heads, kv_heads in head_counts(query_counts):
        for devices in range(1, query_heads + 1):
            check(query_heads, kv_heads, devices)


@pytest.mark.parametrize(
    ("shape", "most_kv_heads", "most_query_heads"),
    [
        ((32, 8, 4), 2, 8),
        ((9, 3, 2), 2, 5),
        ((9, 3, 4), 1, 3),
        ((28, 4, 8), 1, 4),
        ((71, 1, 8), 1, 9),
        ((32, 8, 3), 3, 12),
        ((40, 10, 4), 3, 10),
    ],
)
def test_shapes_of_public_models(shape, most_kv_heads, most_query_heads):
    shards = place_heads(*shape[:2], (1,) * shape[2], "heads")
    assert max(len(shard.kv_heads) for shard in shards) == most_kv_heads
    assert max(len(shard.query_heads) for shard in shards) == most_query_heads


@pytest.mark.parametrize("split", ["heads", "tokens"])
def test_more_devices_than_query_heads_are_refused(split):
    with pytest.raises(KVPassError, match="1 to 9"):
        place_heads(9, 3, (1,) * 10, split)


def test_even_split_puts_longer_runs_first():
    assert split_evenly(8, 3) == (range(3), range(3, 6), range(6, 8))
    assert [len(run) for run in split_evenly(2, 4)] == [1, 1, 0, 0]


def test_repeat_must_divide_the_group():
    assert repeated_kv_heads(24, 2, 4) == 8
    with pytest.raises(KVPassError, match=r"fit are 1, 7$"):
        repeated_kv_heads(14, 2, 2)
