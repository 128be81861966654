"""A tiny random model of each family, against transformers."""

import gzip
import logging
import re
from collections import Counter
from pathlib import Path

import pytest
from iree.compiler import ir

import kvpass
from kvpass.ir.builder import device_of
from kvpass.ir.graph import functions, producer
from kvpass.ir.pass_manager import mlir_context
from kvpass.ir.tensors import type_of
from kvpass.weights.fold import constant_roots
from support.families import FAMILIES
from support.matching import assert_matches

GROUPS = {name: 3 for name, (_, config) in FAMILIES.items() if "num_key_value_heads" not in config}
GROUPS |= {"falcon, multi-query": 6, "falcon, new decoder": 3, "gpt_bigcode": 6}
QUICK = ("gemma2", "opt, 350M layout", "codegen", "deepseek_v3", "gemma4", "llama4", "lfm2", "nemotron_h")
QUICK_PLANS = ("gemma2", "codegen", "deepseek_v3", "nemotron_h")
WITHOUT_ROPE = (
    "opt",
    "gpt2",
    "gpt_bigcode",
    "bloom",
    "mpt",
    "kimi_linear",
    "granitemoehybrid",
    "nemotron_h",
    "jamba",
)
SHARE_WITH_ROPE = dict.fromkeys(WITHOUT_ROPE, 0) | {"llama4_text": 0.5}
FUSED = {
    **dict.fromkeys(("codegen", "gptj", "cohere", "deepseek_v2"), ("interleaved",)),
    **dict.fromkeys(("gemma3n_text", "gemma4_text"), ("has_value_norm",)),
    "llama4_text": ("interleaved", "norms_last"),
}
DEVICES = {name: 2 + number % 2 for number, name in enumerate(FAMILIES)}


def checkpoint(tiny, name):
    model_type, config = FAMILIES[name]
    return tiny(model_type, **config)


def assert_matches_on_kernels(tiny, compiled, caplog, name, **options):
    folder = checkpoint(tiny, name)
    with caplog.at_level(logging.DEBUG, "kvpass"):
        assert_matches(compiled, folder, **options, context=90)  # a context that no other test has exported
    assert "attention blocks of" in caplog.text and "no kernel takes" not in caplog.text
    assert "the trace has" not in caplog.text
    fused = [each.args for each in caplog.records if each.module == "prepared_heads"]
    rotating = [each for each in fused if each["rotary_width"]]
    assert len(rotating) == len(fused) * SHARE_WITH_ROPE.get(FAMILIES[name][0], 1)
    assert all(
        each[flag]
        for each in rotating
        if not each["queries_only"]
        for flag in FUSED.get(FAMILIES[name][0], ())
    )


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_one_device(tiny, compiled, caplog, name):
    assert_matches_on_kernels(tiny, compiled, caplog, name)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in FAMILIES]
)
def test_several_devices(tiny, compiled, caplog, name):
    assert_matches_on_kernels(tiny, compiled, caplog, name, devices=DEVICES[name])


@pytest.mark.full
@pytest.mark.parametrize("name", GROUPS)
def test_one_kv_head_for_each_query_head(tiny, compiled, name):
    folder = checkpoint(tiny, name)
    assert kvpass.plan(folder, kv_repeat=GROUPS[name]).as_dict()["effective_kv_heads"] == 6
    assert_matches(compiled, folder, kv_repeat=GROUPS[name])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bloom", {"devices": 4, "split": "tokens"}),
        *(
            pytest.param(name, options, marks=pytest.mark.full)
            for name, options in [
                ("gpt_oss", {"no_kernels": True}),
                ("deepseek_v3", {"no_kernels": True, "kv_repeat": 2}),
                ("deepseek_v3", {"devices": 2, "split": "tokens"}),
                ("deepseek_v3", {"kv_dtype": "f16"}),
                ("gemma4", {"devices": 4, "split": "tokens"}),
                ("gemma4", {"no_kernels": True}),
                ("llama4", {"devices": 3, "split": "tokens", "no_kernels": True}),
                ("llama4", {"devices": 3, "split": "tokens"}),
                ("kimi_linear", {"devices": 6}),
                ("jamba", {"no_kernels": True}),
                ("qwen3_next", {"devices": 4, "split": "tokens"}),
                ("gpt_oss", {"devices": 3, "split": "tokens"}),
                ("mpt", {"devices": 4, "split": "tokens", "no_kernels": True}),
            ]
        ),
    ],
    ids=str,
)
def test_split_by_tokens_and_in_generated_code(tiny, compiled, name, options):
    assert_matches(compiled, checkpoint(tiny, name), **options)


def weight_bytes(folder, output, **options):
    """By device, of the weights that the IR uses after the passes. A tied one counts once."""
    text = (
        kvpass.export_model(folder, output, compile_to="passes", **options) / "model.passes.mlir"
    ).read_text()
    with mlir_context():
        module = ir.Module.parse(text)
        held = {
            (device_of(producer(value)), key): type_of(value).byte_size
            for key, values in constant_roots(functions(module.operation)).items()
            for value in values
            if not key.startswith("constant.")
        }
    totals = Counter()
    for (device, _), size in held.items():
        totals[device] += size
    return [size for _, size in sorted(totals.items())]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *(
            pytest.param(name, "heads", marks=() if name in QUICK_PLANS else pytest.mark.full)
            for name in FAMILIES
        ),
        pytest.param("deepseek_v3", "tokens", marks=pytest.mark.full),
    ],
)
def test_each_device_holds_the_weights_that_the_plan_gives_it(tiny, tmp_path, name, split):
    folder, placement = checkpoint(tiny, name), {"devices": DEVICES[name], "split": split}
    planned = [device["weight_bytes"] for device in kvpass.plan(folder, **placement).as_dict()["devices"]]
    held = weight_bytes(folder, tmp_path, **placement)
    assert held == pytest.approx(planned, rel=0.03)  # the plan does not know that one device adds a bias
    assert max(held) < 0.62 * kvpass.plan(folder).as_dict()["devices"][0]["weight_bytes"]


def test_the_manuals_table_lists_these_families(tiny):
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"(?m)^\| `(\w+)` \| ([a-z, ]+) \|", manual.split("## Other")[0].lower()))
    del listed["model_type"]  # the heading
    kinds = {}
    for name, (model_type, _) in FAMILIES.items():
        kinds.setdefault(model_type, set()).add(kvpass.plan(checkpoint(tiny, name)).kind)
    assert listed == {model_type: ", ".join(sorted(each)) for model_type, each in kinds.items()}


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.full)])
def test_no_row_of_a_fused_projection_is_read_in_vain(tiny, compiled, devices):
    """Queries share a projection with their gates, and so do a scan's operands."""
    widths = {"hidden_size": 32, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 4}
    widths |= {
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }
    folder = tiny("qwen3_next", **FAMILIES["qwen3_next"][1] | widths | {"mlp_only_layers": [0, 1]})
    artifact = compiled(folder, devices=devices)
    assert_matches(compiled, folder, devices=devices)
    text = gzip.decompress((artifact / "model.mlir.gz").read_bytes()).decode()
    found = Counter(map(int, re.findall(r"flow.dispatch @kernels::@linear_\d+_32x(\d+)", text)))
    # Attention's QKV, its gate and, on four devices, its output; then the scan's operands and gate.
    wide = {384: 1, 128: 1, 768: 1} if devices == 1 else {96: 4, 32: 8, 128: 4, 64: 4}
    assert {width: count for width, count in found.items() if width % 32 == 0} == wide
