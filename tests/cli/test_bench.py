import re

import pytest

from kvpass.artifact.manifest import read_manifest
from kvpass.bench.timing import prefill_operations
from support.commands import run_kvpass


@pytest.mark.parametrize("devices", [1, 2])
def test_figures_shares_of_the_host_and_a_breakdown(tiny, compiled, capsys, devices):
    artifact = compiled(tiny(), **({"devices": 2} if devices == 2 else {"max_sequences": 3}))
    status, out, _ = run_kvpass(capsys, "bench", artifact, "--rounds", 1, "--prefill", 8, 500, "--depth", 20)
    assert status == 0
    assert re.findall(r"prefill of (\d+) tokens: .* GFLOP/s, \d+% of this host's", out) == ["8", "96"]
    assert re.search(r"decode at depth 20: .* GB/s, \d+% of this host's", out)
    rows = {name: shares for name, *shares in re.findall(r"(?m)^(.*?) +([\d.]+)% +([\d.]+)%$", out)}
    assert {"attend", "write_cache", "embedding", f"linear 48x{74 // devices}"} <= set(rows)
    for column in zip(*rows.values(), strict=True):
        assert sum(map(float, column)) == pytest.approx(100, abs=1)


def test_a_prefill_counts_only_the_work_that_it_needs(tiny, compiled):
    """The last layer's output projection and MLP, and the head, are for the wanted row alone."""
    projections = 2 * 48 * (48 + 16 + 16) + 48 * 48 + 3 * 48 * 74
    attention = 2 * 6 * (8 + 8) * sum(range(1, 11))
    for options in ({"devices": 2}, {"max_sequences": 3}):
        manifest = read_manifest(compiled(tiny(), **options))
        assert prefill_operations(manifest, 10) == 2 * (10 * projections + attention)


@pytest.mark.parametrize("flag", ["--rounds", "--prefill", "--depth"])
def test_a_count_of_none_is_refused(talker, capsys, flag):
    status, _, err = run_kvpass(capsys, "bench", talker, flag, 0)
    assert status == 2 and flag in err
