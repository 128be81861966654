"""The serving benchmark's clients, against a real server."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "tools" / "benchmarks"))

from clients import complete, complete_all
from systems import SystemFailedError


def test_each_answer_is_counted_and_a_short_one_fails(server):
    _, timings = complete_all(server.address[1], [[1, 2], [3], [4]], 6, clients=2)
    assert [len(each.gaps) for each in timings] == [5] * 3
    with pytest.raises(SystemFailedError, match="lacks its 9 tokens"):
        complete(server.address[1], [1] * 2044, 9)
