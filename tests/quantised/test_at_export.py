"""`--weights int8`, `--weights int4` and `--kv-dtype int8`."""

import re

import numpy as np
import pytest
import torch
from iree.runtime import ParameterIndex
from safetensors.torch import load_file

import kvpass
from kvpass.exporter.sample_texts import VERIFICATION, sample_ids
from kvpass.quantisation.config import AT_EXPORT
from kvpass.quantisation.fitting import quantise
from kvpass.quantisation.tensor import plain
from support.commands import run_kvpass
from support.families import FAMILIES
from support.matching import assert_matches
from support.tiny_models import VOCABULARY, load_reference, random_ids, reference_logits

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
full = pytest.mark.full
EVERY_EXPERT = {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
MODELS = FAMILIES | {"deepseek_v3, no choice": ("deepseek_v3", FAMILIES["deepseek_v3"][1] | EVERY_EXPERT)}


def family(tiny, name):
    return tiny(MODELS[name][0], **MODELS[name][1])


def loss_in(out):
    return float(re.search(r"loss against the original weights: mean KL (\S+),", out)[1])


@pytest.mark.parametrize(("weights", "most"), [("int8", 0.007), ("int4", 0.085)])
def test_the_error_is_what_so_many_bits_allow(weights, most):
    matrix = torch.randn(40, 200, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1], matrix[2] = 0, 0.37, matrix[2].abs() + 1e-12
    rounded = plain(quantise("w", matrix, AT_EXPORT[weights]))
    assert (rounded - matrix).norm() < most * matrix.norm()
    assert not rounded[0].any()
    torch.testing.assert_close(rounded[1], matrix[1], rtol=5e-3, atol=0)


@pytest.mark.parametrize("weights", AT_EXPORT)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e9])
def test_values_that_no_scale_holds_are_refused(weights, value):
    with pytest.raises(kvpass.KVPassError, match=f"w has values that {weights} cannot hold"):
        plain(quantise("w", torch.tensor([[1.0, value]]), AT_EXPORT[weights]))


@pytest.mark.parametrize(
    ("name", "weights", "options"),
    [
        ("llama", "int4", {"devices": 2}),
        pytest.param("llama", "int8", {"kv_repeat": 3}, marks=full),
        pytest.param("gpt2", "int4", {"devices": 3}, marks=full),
        pytest.param("phi3", "int8", {"no_kernels": True}, marks=full),
        pytest.param("gpt_oss", "int4", {"devices": 2}, marks=full),
        pytest.param("deepseek_v3, no choice", "int8", {}, marks=full),
    ],
    ids=str,
)
def test_verify_matches_on_the_same_weights_and_reports_the_loss(
    tiny, compiled, capsys, name, weights, options
):
    artifact = compiled(family(tiny, name), weights=weights, activations="f32", **options)
    status, out, _ = run_kvpass(capsys, "verify", artifact)
    assert status == 0
    assert max(map(float, re.findall(r"(?:prefill|decode) +(\S+)", out))) < 1e-4
    least, most = {"int8": (1e-6, 1e-2), "int4": (1e-3, 0.5)}[weights]
    assert least < loss_in(out) < most


@full
def test_where_rounding_changes_the_experts_the_loss_is_pytorch_s_own(tiny, compiled, capsys):
    folder, ids = family(tiny, "deepseek_v3"), sample_ids(VERIFICATION, None, VOCABULARY, 96)
    artifact = compiled(folder, weights="int8", activations="f32")
    status, out, _ = run_kvpass(capsys, "verify", artifact, "--tokens", len(ids))
    assert status == 0
    assert max(map(float, re.findall(r"(?:prefill|decode) +(\S+)", out))) < 1e-4
    reference = load_reference(folder)
    original = torch.tensor(reference_logits(reference, ids)).log_softmax(-1)
    for name, weight in reference.state_dict().items():
        if weight.dim() > 1 and not name.endswith(".gate.weight"):
            weight.copy_(plain(quantise(name, weight.clone(), AT_EXPORT["int8"])))
    rounded = torch.tensor(reference_logits(reference, ids)).log_softmax(-1)
    own = (original.exp() * (original - rounded)).sum(-1).mean().item()
    assert loss_in(out) == pytest.approx(own, rel=0.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mistral", {"devices": 2, "split": "tokens"}),
        pytest.param("llama", {"no_kernels": True}, marks=full),
        pytest.param("qwen3", {"devices": 3, "kv_repeat": 3}, marks=full),
    ],
    ids=str,
)
def test_an_int8_cache_matches_and_is_saved_exactly(tiny, compiled, tmp_path, name, options):
    assert_matches(compiled, family(tiny, name), kv_dtype="int8", **options)
    ids = random_ids(50)
    with kvpass.load(compiled(family(tiny, name), kv_dtype="int8", **options)) as model:
        with model.new_sequence() as sequence:
            sequence.extend(ids[:40])
            sequence.save(tmp_path / "cache")
            expected = sequence.extend(ids[40:])
        model.new_sequence().extend(random_ids(50, seed=1))
        np.testing.assert_array_equal(model.restore(tmp_path / "cache").extend(ids[40:]), expected)


@full
@pytest.mark.parametrize("options", [{}, {"no_kernels": True}], ids=str)
def test_a_latent_cache_in_int8(tiny, compiled, options):
    config = FAMILIES["deepseek_v3"][1] | {"first_k_dense_replace": 2}  # rounding would upset a router
    assert_matches(compiled, tiny("deepseek_v3", **config), kv_dtype="int8", **options)


@full
def test_a_latent_cache_s_expansion_stays_packed(tiny, compiled, capsys):
    widths = {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "v_head_dim": 64}
    folder = tiny("deepseek_v3", **FAMILIES["deepseek_v3"][1] | widths)
    artifact = compiled(folder, weights="int4", activations="f32")
    index = ParameterIndex()
    index.load(str(artifact / "model.irpa"))
    stored = sum(entry.length for key, entry in index.items() if "kv_b_proj" in key)
    original = load_file(folder / "model.safetensors")
    weights = sum(tensor.numel() for key, tensor in original.items() if "kv_b_proj" in key)
    assert 0.5 < stored / weights < 0.62
    assert run_kvpass(capsys, "verify", artifact)[0] == 0


def test_the_plan_counts_the_scales(tiny):
    folder = tiny(hidden_size=384, intermediate_size=512, vocab_size=64, dtype=torch.bfloat16)
    plans = {each: kvpass.plan(folder, weights=each).as_dict()["devices"][0] for each in AT_EXPORT}
    projections, tables, norms = 2 * 384 * (2 * 384 + 2 * 128 + 3 * 512), 2 * 64 * 384, 5 * 384 * 2
    assert plans["int8"]["weight_bytes"] == (projections + tables) * 66 // 64 + norms
    assert plans["int4"]["weight_bytes"] == projections * 19 // 32 + tables * 66 // 64 + norms
    narrow, wide = (kvpass.plan(folder, kv_dtype=each).cache_bytes[0] for each in ("int8", "f16"))
    assert narrow * 64 == wide * 34


@full
@pytest.mark.parametrize(
    ("options", "most_loss"),
    [({"weights": "int8"}, 1e-2), ({"weights": "int4"}, 0.5), ({"kv_dtype": "int8"}, None)],
    ids=str,
)
def test_smollm2(tmp_path, capsys, options, most_loss):
    artifact = kvpass.export_model(SMALL, tmp_path, **options)
    status, out, _ = run_kvpass(capsys, "verify", artifact)
    assert status == 0, out
    assert most_loss is None or loss_in(out) < most_loss
    planned = kvpass.plan(SMALL, **options).as_dict()["devices"][0]["weight_bytes"]
    planned *= 1 if "weights" in options else 12.1 / 16  # a CPU keeps bf16 in 12 bits, and its scales
    assert (artifact / "model.irpa").stat().st_size == pytest.approx(planned, rel=0.01)
