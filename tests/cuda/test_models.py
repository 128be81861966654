"""Tiny models against transformers, on the stand-in driver, and which kernels ran them."""

import logging
import shutil

import numpy as np
import pytest
import torch

import kvpass
from kvpass.exporter.rebuild import rebuild
from kvpass.exporter.verify import Verifier
from kvpass.targets.choice import find_target
from kvpass.targets.cuda import ptx, target
from support.cuda_kernels import DECODING, kernels_in, projections
from support.families import FAMILIES
from support.matching import KL_BOUNDS, TINY_BOUND, mean_kl
from support.quantised import CHECKPOINTS
from support.simulated_cuda import read_log, simulated
from support.tiny_models import logits_in_phases

full = pytest.mark.full

BF16, F16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}


@pytest.fixture
def check(compiled, tmp_path):
    """Holds a model to its bound, through a prefill, a chunk and decoding. Gives the kernels that ran."""

    def run(checkpoint, tokens=80, **options):
        folder = compiled(checkpoint, target="cuda", **options)
        (log := tmp_path / "log").write_text("")
        reference = Verifier(folder, None, None, tokens, False)  # on the same weights, dequantised
        ids, expected = reference._ids, reference._expected
        with simulated(arch="sm_86", ptx=8.0, log=log), kvpass.load(folder) as model:
            logits, kv_dtype = logits_in_phases(model, ids, len(ids) - 12, 9), model.manifest.kv_dtype
        if kv_dtype == "f32":
            np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)
        else:
            assert mean_kl(logits, expected) <= KL_BOUNDS[kv_dtype]
        return set(kernels_in(log))

    return run


def family(tiny, name, **changes):
    model_type, config = FAMILIES[name]
    return tiny(model_type, **config | changes)


def test_bf16(tiny, check):
    assert check(tiny(**BF16)) == projections("bf16") | DECODING | {"embedding"}


@full
def test_f16_with_a_tied_head(tiny, check):
    assert check(tiny(**F16, tie_word_embeddings=True)) == projections("f16") | DECODING | {"embedding"}


@pytest.mark.parametrize(
    ("weights", "formats", "kv_dtype"),
    [
        ("int4", ["4bit", "8bit"], "f16"),
        pytest.param("int4", ["4bit", "8bit"], "f32", marks=full),
        pytest.param("int8", ["8bit"], "f32", marks=full),
    ],
    ids=str,
)
def test_quantised_at_export(tiny, check, weights, formats, kv_dtype):
    checkpoint = tiny(hidden_size=96, intermediate_size=160, **BF16)
    tiled = {"attend_tile_f16"} if kv_dtype == "f16" else set()
    expected = projections(*formats) | DECODING | tiled | {"portable embedding"}
    assert check(checkpoint, weights=weights, kv_dtype=kv_dtype) == expected


@full
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("awq", "project_tile_4bit"),
        ("gptq4-mixtral", "portable expert_linear"),  # in activation order
        ("fp8-by-block", "project_row_8bit"),
        ("mxfp4-gpt-oss", "project_row_4bit"),
        ("gptq4-ordered", "portable linear"),
    ],
)
def test_quantised_checkpoints(check, name, kernel):
    assert kernel in check(CHECKPOINTS / name)


@full
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "gemma2", "gemma4", "llama4", "gpt2", "bloom"])
def test_experts_windows_and_other_families(tiny, check, name):
    assert check(family(tiny, name, **BF16)) == projections("bf16") | DECODING | {"embedding"}


@full
def test_experts_in_int4(tiny, check):
    checkpoint = family(tiny, "mixtral", hidden_size=96, intermediate_size=160, **BF16)
    kernels = check(checkpoint, 96, weights="int4")
    assert projections("4bit") < kernels and "portable expert_linear" not in kernels


@full
@pytest.mark.parametrize(("name", "kv_dtype"), [("gemma3", "f16"), ("gemma4", "f16"), ("gpt_oss", "bf16")])
def test_tiled_attention(tiny, check, name, kv_dtype):
    assert f"attend_tile_{kv_dtype}" in check(
        family(tiny, name, **BF16), kv_dtype=kv_dtype, activations="f32"
    )


@full
def test_default_options_and_keys_in_several_parts(tiny, check):
    checkpoint = tiny(head_dim=64, max_position_embeddings=300, **BF16)
    assert "attend_tile_f16" in check(checkpoint, 280, kv_dtype="auto")


@full
def test_what_is_left_to_the_portable_kernels(tiny, check):
    attention = {"portable write_cache", "portable attend"}
    assert check(tiny()) == DECODING | {"portable linear", "portable embedding"}
    assert attention < check(tiny(**BF16), kv_dtype="int8")


@full
@pytest.mark.parametrize("options", [{}, {"split": "tokens"}, {"kv_dtype": "f16"}], ids=str)
def test_nine_and_three_heads_on_two_cards(tiny, check, options):
    checkpoint = tiny(hidden_size=72, num_attention_heads=9, num_key_value_heads=3, head_dim=16, **BF16)
    assert projections("bf16") | DECODING <= check(checkpoint, devices=2, **options)


def test_a_step_is_one_graph_of_six_kernels_for_each_layer(tiny, compiled, tmp_path):
    folder, log = compiled(tiny(**BF16), target="cuda"), tmp_path / "log"
    with simulated(log=log), kvpass.load(folder) as model, model.new_sequence() as sequence:
        sequence.extend([5])
    assert [name for name, _ in read_log(log)].count("cuGraphLaunch") == 1
    assert kernels_in(log) == {
        "embedding": 1,
        "project_row_bf16": 2 * 4 + 1,
        "write_cache": 2,
        "attend_split": 2,
    }


@full
def test_rebuilding_needs_no_ptx_of_the_installation(tiny, compiled, tmp_path, monkeypatch):
    folder = shutil.copytree(compiled(tiny(**BF16), target="cuda"), tmp_path / "copy")
    for module in (ptx, target):
        monkeypatch.setattr(module, "ptx_file", lambda: None)
    rebuild(folder)
    with simulated(log=tmp_path / "log"), kvpass.load(folder) as model, model.new_sequence() as sequence:
        assert np.isfinite(sequence.extend([5])).all()
    assert set(kernels_in(tmp_path / "log")) == DECODING | {"embedding", "project_row_bf16"}


def test_older_cards_and_builds_without_nvrtc_get_the_portable_kernels(monkeypatch, caplog):
    assert all(find_target("cuda", arch).kernel_object for arch in (None, "sm_86", "sm_120"))
    assert not any(find_target("cuda", arch).kernel_object for arch in ("sm_70", "sm_75"))
    monkeypatch.setattr(target, "ptx_file", lambda: None)
    with caplog.at_level(logging.WARNING):
        assert not find_target("cuda", None).reads_slabs
    assert "only the portable kernels" in caplog.text
