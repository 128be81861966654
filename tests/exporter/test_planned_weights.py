"""The plan's weights, against what `shard` puts on each device."""

import pytest

import kvpass
from support.families import FAMILIES
from support.sharded_weights import weight_bytes_by_device

MODELS = FAMILIES | {"olmo2": ("olmo2", {})}


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "placement"),
    [
        ("olmo2", {"shares": "1,2"}),
        ("llama", {"shares": "1,2", "split": "tokens"}),
        ("deepseek_v3", {"shares": "1,2"}),
        ("qwen3_next", {"shares": "1,2"}),
        ("deepseek_v3", {"devices": 2, "split": "layers"}),
        ("nemotron_h", {"devices": 2, "split": "layers"}),
        ("gpt2", {"devices": 2, "split": "layers"}),
    ],
    ids=str,
)
def test_each_device_holds_what_the_plan_says(tiny, tmp_path, name, placement):
    folder = tiny(MODELS[name][0], **MODELS[name][1])
    planned = [each["weight_bytes"] for each in kvpass.plan(folder, **placement).as_dict()["devices"]]
    assert planned == pytest.approx(weight_bytes_by_device(folder, tmp_path, **placement), rel=0.01)
