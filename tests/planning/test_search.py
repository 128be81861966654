"""--memory with a size for each device, and its hints with one."""

import json
import shlex
from itertools import product

import pytest

from kvpass.cli.main import main
from kvpass.planning.heads import SPLITS
from planning.configs import UNKNOWN, plan_of, save

GIB = 2**30
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}
SMALL = LLAMA_70B | {"num_hidden_layers": 6, "vocab_size": 1000}


def needed(plan):
    return [each["total_bytes"] + each["working_bytes"] for each in plan.as_dict()["devices"]]


def test_the_printed_command_is_the_plan_that_fits(tmp_path, capsys):
    model, sizes = str(save(tmp_path, SMALL)), "--memory=3GiB,3GiB,6GiB"
    assert main(["plan", model, sizes, "--context=1000", "--weights=f16"]) == 0
    command = next(line for line in capsys.readouterr().out.splitlines() if "kvpass export" in line)
    assert shlex.split(command)[2:] == [model, "--context", "1000", "--shares", "1,1,2", "--weights", "f16"]
    assert main(["plan", *shlex.split(command)[2:], "--json"]) == 0
    devices = json.loads(capsys.readouterr().out)["devices"]
    for device, size in zip(devices, (3, 3, 6), strict=True):
        assert device["total_bytes"] + device["working_bytes"] <= size * GIB


def test_flags_that_change_no_size_reach_the_command(tmp_path, capsys):
    plan = ["plan", str(save(tmp_path, SMALL)), "--memory=3GiB,3GiB,6GiB", "--json"]
    flags = ["--distributed", "--iree-flag=--iree-opt-level=O2", "--iree-flag=--dump-to=my folder"]
    assert main(plan) == 0
    plain = json.loads(capsys.readouterr().out)
    assert main([*plan, *flags]) == 0
    flagged = json.loads(capsys.readouterr().out)
    assert shlex.split(flagged.pop("export_command")) == [*shlex.split(plain.pop("export_command")), *flags]
    assert flagged == plain


def test_where_nothing_fits_there_is_no_command(tmp_path, capsys):
    assert main(["plan", str(save(tmp_path, SMALL)), "--memory=3GiB,6GiB"]) == 1
    printed = capsys.readouterr().out
    assert "Does not fit in 3.00 GiB + 6.00 GiB" in printed
    assert "kvpass export" not in printed


def test_another_split_is_taken_only_if_heads_cannot_fit(tmp_path):
    one_kv_head = SMALL | {"num_key_value_heads": 1, "max_position_embeddings": 2**20}
    for context, split in [(4096, "heads"), (2**20, "tokens")]:
        plan = plan_of(tmp_path, one_kv_head, memory=["5GiB", "9GiB"], context=context)
        assert (plan.placement.split, plan.fit.fits) == (split, True)


def test_layers_are_the_last_resort_and_allow_for_the_vocabulary(tmp_path):
    few_heads = LLAMA_70B | {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 12}
    plan = plan_of(tmp_path, few_heads, memory="10GiB,10GiB,10GiB", context=100)
    assert (plan.placement.split, plan.fit.fits) == ("layers", True)
    assert [len(each["layers"]) for each in plan.as_dict()["devices"]] == [
        2,
        5,
        5,
    ]  # the vocabulary weighs two


def test_unknown_weights_are_shared_in_proportion_to_the_sizes(tmp_path):
    plan = plan_of(tmp_path, UNKNOWN | {"num_key_value_heads": 1}, memory="8GiB,24GiB")
    assert (plan.placement.shares, plan.fit.fits) == ((1, 3), None)


def test_what_is_given_is_kept(tmp_path):
    assert plan_of(tmp_path, SMALL, memory="9GiB,9GiB", split="tokens").placement.split == "tokens"
    assert plan_of(tmp_path, SMALL, memory="20GiB,9GiB", shares="1,2").placement.shares == (1, 2)


@pytest.mark.full
@pytest.mark.parametrize("split", SPLITS)
def test_whatever_small_shares_fit_is_found(tmp_path, split):
    for shares in product((1, 2, 5), (1, 3), (2,)):
        memory = [round(size * 1.03) for size in needed(plan_of(tmp_path, SMALL, shares=shares, split=split))]
        plan = plan_of(tmp_path, SMALL, memory=memory, split=split)
        assert plan.fit.fits, shares
        assert all(map(int.__le__, needed(plan), memory))


def test_one_size_names_a_split_that_needs_fewer_devices(tmp_path, capsys):
    flags = ["--devices=3", "--memory=80GB", "--context=131072", "--max-sequences=2"]
    assert main(["plan", str(save(tmp_path, LLAMA_70B)), *flags]) == 1
    assert "tokens: 4\n  with --split tokens, it fits on 3\n" in capsys.readouterr().out


def test_weights_and_cache_alone_do_not_fit(tmp_path):
    (device,) = plan_of(tmp_path, SMALL).as_dict()["devices"]
    assert device["working_bytes"] > 512 * 4 * (SMALL["intermediate_size"] + SMALL["hidden_size"])
    fit = plan_of(tmp_path, SMALL, memory=device["total_bytes"]).fit
    assert (fit.fits, fit.needed_bytes) == (False, device["total_bytes"] + device["working_bytes"])


def test_attention_is_divided_whatever_its_parent_is_called(tmp_path):
    dbrx = {"model_type": "dbrx", "d_model": 6144, "n_heads": 48, "n_layers": 2}
    dbrx |= {
        "attn_config": {"kv_n_heads": 8, "rope_theta": 500000},
        "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16},
    }
    whole, each = (plan_of(tmp_path, dbrx, devices=n).as_dict()["devices"][0]["weight_bytes"] for n in (1, 8))
    assert 8 * each == pytest.approx(whole, rel=1e-3)
