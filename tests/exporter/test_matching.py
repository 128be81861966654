"""Tiny random models on one device, against transformers."""

import logging

import numpy as np
import pytest
import torch
from iree.runtime import ParameterIndex

import kvpass
from kvpass.artifact.host import host_cpu_features
from support.matching import TINY_BOUND, assert_matches
from support.tiny_models import ABSENT, load_reference, random_ids, reference_logits

MODELS = {
    "llama": ("llama", {}),
    "qwen2 with biases": ("qwen2", {}),
    "qwen3 with head norms and its own head width": ("qwen3", {"head_dim": 20}),
    "phi with a null head count": ("phi", {"num_key_value_heads": None}),
    "llama without the key": ("llama", {"num_key_value_heads": ABSENT}),
    "mistral with a window": ("mistral", {"sliding_window": 7}),
}
GROUPED = ["llama", "qwen2 with biases", "qwen3 with head norms and its own head width"]


def checkpoint(tiny, name):
    model_type, config = MODELS[name]
    return tiny(model_type, **config)


@pytest.mark.parametrize("name", MODELS)
def test_matches(tiny, compiled, name):
    assert_matches(compiled, checkpoint(tiny, name))


@pytest.mark.parametrize("name", GROUPED)
def test_repeated_kv_heads_triple_the_cache_and_keep_the_logits(tiny, compiled, name):
    folder = checkpoint(tiny, name)
    assert_matches(compiled, folder, kv_repeat=3)
    with kvpass.load(compiled(folder)) as plain, kvpass.load(compiled(folder, kv_repeat=3)) as repeated:
        assert repeated.cache_bytes == [3 * plain.cache_bytes[0]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mistral with a window", {"kv_dtype": "f16", "max_sequences": 2}),
        pytest.param("qwen2 with biases", {"kv_repeat": 3}, marks=pytest.mark.full),
        *(pytest.param(name, {}, marks=pytest.mark.full) for name in MODELS),
        pytest.param("llama", {"kv_dtype": "bf16"}, marks=pytest.mark.full),
    ],
)
def test_generated_code_alone_matches(tiny, compiled, name, options):
    assert_matches(compiled, checkpoint(tiny, name), no_kernels=True, **options)


@pytest.mark.parametrize(("kv_dtype", "dtype"), [("f16", torch.bfloat16), ("bf16", torch.float16)])
def test_16_bit_caches(tiny, compiled, kv_dtype, dtype):
    assert_matches(compiled, tiny(dtype=dtype), kv_dtype=kv_dtype)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {"arch": "portable"}),
        pytest.param(torch.bfloat16, {"no_kernels": True}, marks=pytest.mark.full),
    ]
    + [(torch.bfloat16, {"arch": "avx2"})] * ("avx2" in host_cpu_features()),
)
def test_16_bit_weights_lose_nothing_and_tied_ones_are_stored_once(tiny, compiled, dtype, options):
    folder = tiny(dtype=dtype, tie_word_embeddings=True, vocab_size=4000)
    assert_matches(compiled, folder, **options)
    stored = ParameterIndex()
    stored.load(str(compiled(folder, **options) / "model.irpa"))
    assert (
        sum(entry.length for _, entry in stored.items())
        < 1.05 * (folder / "model.safetensors").stat().st_size
    )


def test_heads_too_wide_for_the_kernel_go_to_generated_code(tiny, compiled, caplog):
    with caplog.at_level(logging.INFO, "kvpass"):
        assert_matches(
            compiled, tiny(num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1, head_dim=600)
        )
    assert "no kernel takes kvpass.attention at modeling_llama.py" in caplog.text


def test_the_tiny_models_notice_swapped_kv_heads(tiny):
    reference, ids = load_reference(tiny()), random_ids(42)
    before = reference_logits(reference, ids)
    attention = reference.model.layers[-1].self_attn
    for projection in (attention.k_proj, attention.v_proj):
        projection.weight.data = projection.weight.data.roll(attention.head_dim, 0)
    assert np.abs(reference_logits(reference, ids) - before).max() > 1000 * TINY_BOUND
