"""Tiny random models on several devices, against transformers."""

import logging
import random

import numpy as np
import pytest

import kvpass
from support.matching import TINY_BOUND, assert_matches
from support.tiny_models import load_reference, random_ids, reference_logits

SHAPES = [(9, 3), (14, 2), (8, 1), (12, 12), (10, 5)]
QUICK = [
    (9, 3, 2, "heads"),
    (14, 2, 3, "heads"),
    (10, 5, 3, "tokens"),
]
CASES = [
    (*shape, devices, split) for shape in SHAPES for devices in (2, 3, 4, 8) for split in ("heads", "tokens")
]


def with_heads(tiny, query_heads, kv_heads, **config):
    """Every projection has a bias, so that one added on each device would show."""
    sizes = {
        "num_attention_heads": query_heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": 4 * query_heads,
    }
    return tiny(**{"head_dim": 8, "attention_bias": True, "mlp_bias": True, **sizes, **config})


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "devices", "split"),
    [case if case in QUICK else pytest.param(*case, marks=pytest.mark.full) for case in CASES],
)
def test_any_heads_on_any_devices(tiny, compiled, query_heads, kv_heads, devices, split):
    assert_matches(compiled, with_heads(tiny, query_heads, kv_heads), devices=devices, split=split)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8))])
def test_drawn_shapes(tiny, compiled, seed):
    draw = random.Random(seed)
    kv_heads, group = draw.randint(1, 5), draw.randint(2, 4)
    config = {"head_dim": draw.choice([4, 6, 16]), "intermediate_size": draw.randint(2, 90)}
    folder = with_heads(tiny, kv_heads * group, kv_heads, tie_word_embeddings=draw.random() < 0.5, **config)
    placement = {"devices": draw.randint(2, min(kv_heads * group, 5)), "split": ("heads", "tokens")[seed % 2]}
    assert_matches(
        compiled, folder, kv_repeat=draw.choice([1, group]), context=draw.randint(42, 70), **placement
    )


@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("mistral", {"sliding_window": 2}, {"devices": 3, "split": "tokens"}),
        pytest.param(
            "mistral",
            {"sliding_window": 2, "num_hidden_layers": 1},
            {"devices": 3, "split": "tokens", "no_kernels": True},
            marks=pytest.mark.full,
        ),
        pytest.param("qwen2", {}, {"devices": 3, "no_kernels": True}, marks=pytest.mark.full),
    ],
    ids=[
        "empty shares",
        "empty shares in generated code",
        "generated code",
    ],
)
def test_other_layers(tiny, compiled, model_type, config, options):
    assert_matches(compiled, tiny(model_type, **config), **options)


def test_a_norm_across_all_heads_stays_whole_and_right(tiny, compiled, caplog):
    with caplog.at_level(logging.INFO, "kvpass"):
        assert_matches(compiled, tiny("olmo2"), devices=2)
    assert "needs its whole input" in caplog.text
    assert "2 projections at modeling_olmo2.py" in caplog.text


def test_a_first_token_leaves_most_shares_empty(tiny, compiled):
    folder, ids = with_heads(tiny, 10, 5), random_ids(4)
    with kvpass.load(compiled(folder, devices=3, split="tokens")) as model, model.new_sequence() as sequence:
        logits = [sequence.extend([token]) for token in ids]
    np.testing.assert_allclose(logits, reference_logits(load_reference(folder), ids), rtol=0, atol=TINY_BOUND)


def test_more_devices_than_query_heads(tiny):
    with pytest.raises(kvpass.KVPassError, match="cannot place 6 query heads on 7 devices"):
        kvpass.export_model(tiny(), devices=7)
