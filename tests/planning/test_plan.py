"""Bytes per device, the memory check, and the command."""

import json
import subprocess
import sys

import pytest

from kvpass import KVPassError
from kvpass.cli.main import main
from kvpass.sizes import parse_size
from planning.configs import LLAMA, UNKNOWN, plan_of, save
from planning.observed import build_model

HEAD_TOKEN_BYTES = 4 * (8 + 8) * 2  # of LLAMA: layers x (K + V) x f16


def column(plan, key):
    return [device[key] for device in plan.as_dict()["devices"]]


@pytest.mark.parametrize(
    ("keywords", "head_tokens", "replication"),
    [
        ({}, [384], 1),
        ({"devices": 2}, [256, 256], 4 / 3),
        ({"devices": 4}, [128] * 4, 4 / 3),
        ({"devices": 2, "split": "tokens"}, [192, 192], 1),
        ({"devices": 9, "split": "tokens"}, [64] * 9, 1.5),
        ({"shares": "1,2"}, [128, 256], 1),
        ({"shares": [1, 2, 4], "split": "tokens"}, [96, 192, 384], 1.75),
        ({"devices": 3, "split": "layers"}, [96, 96, 192], 1),
        ({"shares": "3,1", "split": "layers", "kv_repeat": 3}, [864, 288], 3),
        ({"devices": 2, "kv_repeat": 3}, [640, 512], 3),
        ({"max_sequences": 5, "kv_dtype": "f32"}, [3840], 1),
    ],
)
def test_cache_bytes(tmp_path, keywords, head_tokens, replication):
    """In whole pages: of 64 tokens, or of 32 on each device that shares a head's."""
    plan = plan_of(tmp_path, LLAMA, context=100, **keywords)
    assert (
        list(plan.cache_bytes) == column(plan, "cache_bytes") == [n * HEAD_TOKEN_BYTES for n in head_tokens]
    )
    assert plan.as_dict()["replication"] == pytest.approx(replication, abs=1e-4)


@pytest.mark.parametrize(
    ("window", "context", "kept", "allocated"),
    [
        (8, 100, 128, 128),
        (8, 20, 64, 64),
        (8, 4096, 128, 640),
        (512, 4096, 640, 1152),
        (4096, 9000, 4224, 4736),
    ],
)
def test_a_sliding_layer_is_given_its_window_and_room_for_a_call(tmp_path, window, context, kept, allocated):
    plan = plan_of(tmp_path, LLAMA | {"model_type": "mistral", "sliding_window": window}, context=context)
    assert plan.cache_bytes == plan_of(tmp_path, LLAMA, context=allocated).cache_bytes
    assert (plan.as_dict()["layer_shapes"][0]["tokens_kept"], plan.as_dict()["replication"]) == (kept, 1)


def test_repeating_heads_keeps_the_models_own_numbers(tmp_path):
    plan = plan_of(tmp_path, LLAMA, kv_repeat=3).as_dict()
    assert (plan["kind"], plan["kv_heads"], plan["effective_kv_heads"]) == ("gqa", 3, 9)


def test_context_defaults_to_the_models_up_to_4096(tmp_path):
    assert plan_of(tmp_path, LLAMA).context == 512
    assert plan_of(tmp_path, LLAMA | {"max_position_embeddings": 10**6}).context == 4096
    unlimited = plan_of(tmp_path, UNKNOWN)
    assert (unlimited.context, unlimited.model_context) == (4096, None)
    assert "beyond the model's own 512" in plan_of(tmp_path, LLAMA, context=513).as_dict()["warnings"][0]


@pytest.mark.parametrize(
    "keywords",
    [
        {"devices": 0},
        {"devices": True},
        {"devices": 2.0},
        {"devices": 10},
        {"split": "experts"},
        {"devices": 5, "split": "layers"},
        {"shares": "1,0"},
        {"shares": "1.5,1"},
        {"shares": [1, True]},
        {"shares": []},
        {"shares": 2},
        {"shares": "1,2000"},
        {"shares": "1,2", "devices": 3},
        {"kv_repeat": 2},
        {"context": 2**40},
        {"max_sequences": "2"},
        {"kv_dtype": "int4"},
        {"weights": "int3"},
        {"memory": "lots"},
        {"memory": "0GiB"},
        {"memory": True},
        {"memory": []},
        {"memory": "1GiB,"},
        {"memory": "1,5GiB"},
        {"memory": "1GiB,1GiB", "devices": 3},
        {"memory": "1GiB,1GiB", "shares": "1,1,2"},
    ],
    ids=str,
)
def test_bad_options_name_their_flag(tmp_path, keywords):
    with pytest.raises(KVPassError, match="--" + next(iter(keywords)).replace("_", "-")):
        plan_of(tmp_path, LLAMA, **keywords)


def test_sizes():
    sizes = ["24GiB", "24G", "24 gb", "1.5MiB", "100", 100]
    assert list(map(parse_size, sizes)) == [24 << 30, 24 << 30, 24 * 10**9, 3 << 19, 100, 100]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "phi3", "mixtral"])
def test_one_device_holds_each_parameter_once(tmp_path, model_type):
    values = LLAMA | {"model_type": model_type, "pad_token_id": 0}
    parameters = sum(parameter.numel() for parameter in build_model(values).parameters())
    assert column(plan_of(tmp_path, values), "weight_bytes") == [2 * parameters]


@pytest.mark.parametrize("model_type", ["llama", "phi3"], ids=["separate", "fused"])
@pytest.mark.parametrize(("split", "heads"), [("heads", [(5, 2), (4, 2)]), ("tokens", [(4.5, 1.5)] * 2)])
def test_weights_follow_the_heads_the_mlp_and_the_vocabulary(tmp_path, model_type, split, heads):
    expected = [
        2 * 72 * (4 * (2 * 8 * queries + 2 * 8 * kvs + 3 * 50 + 2) + 2 * vocabulary + 1)
        for (queries, kvs), vocabulary in zip(heads, (51, 50), strict=True)
    ]
    plan = plan_of(tmp_path, LLAMA | {"model_type": model_type, "pad_token_id": 0}, devices=2, split=split)
    assert column(plan, "weight_bytes") == expected


def test_only_the_text_models_weights_count(tmp_path):
    nested = plan_of(tmp_path, {"model_type": "llava", "text_config": LLAMA})
    assert column(nested, "weight_bytes") == column(plan_of(tmp_path, LLAMA), "weight_bytes")


def test_quantised_projections_shrink_the_weights_but_not_the_cache(tmp_path):
    plain, packed = plan_of(tmp_path, LLAMA), plan_of(tmp_path, LLAMA | {"quantization_config": {"bits": 4}})
    projections = 4 * 72 * (2 * 72 + 2 * 24 + 3 * 100)
    assert column(plain, "weight_bytes")[0] - column(packed, "weight_bytes")[0] == projections * 1.5
    assert packed.cache_bytes == plain.cache_bytes


@pytest.mark.parametrize("values", [UNKNOWN, LLAMA | {"quantization_config": {"quant_method": "new"}}])
def test_unknown_weights_never_give_a_yes(tmp_path, values):
    plan = plan_of(tmp_path, values, memory="1GiB")
    assert column(plan, "weight_bytes") == column(plan, "total_bytes") == [None]
    assert plan.fit.fits is None
    assert plan_of(tmp_path, values, memory=100).fit.fits is False


@pytest.mark.parametrize("split", ["heads", "tokens"])
@pytest.mark.parametrize("memory", [1000, 300_000, 2_900_000, 3_300_000, 3_600_000])
def test_the_memory_answers_are_exact(tmp_path, split, memory):
    def fits(**keywords):
        devices = plan_of(tmp_path, LLAMA, split=split, **keywords).as_dict()["devices"]
        return max(each["total_bytes"] + each["working_bytes"] for each in devices) <= memory

    fit = plan_of(tmp_path, LLAMA, devices=2, split=split, memory=memory).fit
    assert fit.fits == fits(devices=2)
    assert fit.fewest_devices == next((devices for devices in range(1, 10) if fits(devices=devices)), None)
    assert fit.longest_context == 0 or fits(devices=2, context=fit.longest_context)
    assert not fits(devices=2, context=fit.longest_context + 1)


def test_json_is_the_python_plan_and_holds_no_path(tmp_path, capsys):
    assert main(["plan", str(save(tmp_path, LLAMA)), "--json", "--devices=4", "--memory=1GiB"]) == 0
    printed = capsys.readouterr().out
    assert json.loads(printed) == plan_of(tmp_path, LLAMA, devices=4, memory="1GiB").as_dict()
    assert tmp_path.name not in printed


def test_the_report_has_a_row_for_each_device_and_each_source(tmp_path, capsys):
    assert main(["plan", str(save(tmp_path, LLAMA)), "--devices=2"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(line.startswith("1 5-8 (4) 1-2 (2) all 128.00 KiB ~") for line in lines)
    assert "KV heads 3 num_key_value_heads" in lines
    assert "Cache in all: 256.00 KiB, replication factor 1.33" in lines


def test_exit_status(tmp_path, capsys):
    model = str(save(tmp_path, LLAMA))
    assert main(["plan", model, "--memory=300KiB"]) == 1
    assert "Does not fit in 300.00 KiB" in capsys.readouterr().out
    assert main(["plan", model, "--devices=10"]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "9 query heads on 10 devices" in err


def test_importing_planning_loads_neither_torch_nor_transformers():
    code = "import sys, kvpass.planning.plan_model; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
