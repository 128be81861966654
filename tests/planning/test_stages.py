"""Which layers go to which device."""

import random

import pytest

from kvpass import KVPassError
from kvpass.cli.main import main
from kvpass.planning.stages import place_blocks, possible_starts
from planning.configs import LLAMA, plan_of, save


def layers_of(plan):
    return [each["layers"] for each in plan.as_dict()["devices"]]


def test_every_device_has_a_run_and_no_cache_is_read_from_another():
    draw = random.Random(0)
    for _ in range(300):
        count = draw.randint(1, 20)
        first_read = [max(block - draw.choice([0, 0, 0, 0, 1, 3]), 0) for block in range(count)]
        shares = tuple(draw.randint(1, 9) for _ in range(draw.randint(1, len(possible_starts(first_read)))))
        devices = place_blocks(first_read, shares)
        assert devices == sorted(devices) and {*devices} == {*range(len(shares))}
        assert devices == [devices[block] for block in first_read]


def test_shares_that_add_up_to_the_layers_count_them():
    assert place_blocks(range(7), (1, 2, 4)) == [0, 1, 1, 2, 2, 2, 2]


def test_layers_that_share_a_cache_stay_together(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 3
    values = LLAMA | {"model_type": "gemma4_text", "num_hidden_layers": 9, "layer_types": kinds}
    values["num_kv_shared_layers"] = 3
    assert layers_of(plan_of(tmp_path, values, shares="7,2", split="layers")) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7, 8],
    ]
    with pytest.raises(KVPassError, match="share a cache stay together, so --devices may be at most 5"):
        plan_of(tmp_path, values, devices=6, split="layers")


def test_the_first_device_has_the_vocabulary(tmp_path, capsys):
    (whole,), (first, second) = (
        [
            each["weight_bytes"]
            for each in plan_of(tmp_path, LLAMA, devices=n, split="layers").as_dict()["devices"]
        ]
        for n in (1, 2)
    )
    assert (first + second, first - second) == (whole, 2 * 72 * (2 * 101 + 1))
    assert main(["plan", str(save(tmp_path, LLAMA)), "--devices=2", "--split=layers"]) == 0
    assert "1 2-3 (2) 0-8 (9) 0-2 (3) all" in " ".join(capsys.readouterr().out.split())
