"""Tiny random models on several ranks, against transformers."""

import sys
from pathlib import Path

import numpy as np
import pytest

import kvpass
from support.families import FAMILIES
from support.matching import PLACEMENT_KEYS, TINY_BOUND
from support.ranks import launch
from support.tiny_models import load_reference, random_ids, reference_logits

_MAMBA = {"mamba_d_ssm": 48, "mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 16}
MODELS = FAMILIES | {
    "9/3": (
        "llama",
        {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36, "num_hidden_layers": 3},
    ),
    "7/1": (
        "llama",
        {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 28, "tie_word_embeddings": True},
    ),
    "norm across heads": ("olmo2", {}),
    "parallel hybrid": ("falcon_h1", _MAMBA),
}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"devices": 2}),
        full("9/3", {"devices": 2, "split": "tokens"}),
        full("9/3", {"shares": "1,2,4"}),
        full("9/3", {"devices": 3, "split": "layers"}),
        full("7/1", {"shares": "1,1,2", "split": "tokens"}),
        full("7/1", {"devices": 2, "no_kernels": True}),
        full("deepseek_v3", {"devices": 2, "split": "tokens"}),
        full("mixtral", {"devices": 3}),
        full("qwen3_next", {"shares": "2,1"}),
        full("qwen3_next", {"devices": 2, "split": "layers"}),  # rank 0 has state, and no cache
        full("gemma4", {"devices": 2, "split": "tokens"}),
        full("norm across heads", {"devices": 2}),
        full("parallel hybrid", {"devices": 2}),
    ],
    ids=str,
)
def test_a_session_on_several_ranks(tiny, compiled, tmp_path, name, options):
    checkpoint, ids = tiny(MODELS[name][0], **MODELS[name][1]), random_ids(74)
    placement = {key: options[key] for key in PLACEMENT_KEYS if key in options}
    cache_bytes = list(kvpass.plan(checkpoint, kv_dtype="f32", max_sequences=3, **placement).cache_bytes)
    np.save(tmp_path / "ids.npy", ids)
    artifact = compiled(checkpoint, distributed=True, **options)
    command = [sys.executable, Path(__file__).with_name("session.py"), artifact, tmp_path]
    assert launch([command] * len(cache_bytes)) == (0, "", "")

    found, reference = np.load(tmp_path / "found.npz"), load_reference(checkpoint)
    expected = reference_logits(reference, ids)
    for key, rows in {"phases": slice(70), "forked": [70, 67], "restored": slice(70, 74)}.items():
        np.testing.assert_allclose(found[key], expected[rows], rtol=0, atol=TINY_BOUND, err_msg=key)
    answer = found["drafted"].tolist()
    assert reference_logits(reference, ids[:70] + answer)[69:75].argmax(-1).tolist() == answer
    assert found["answers"].tolist() == [answer, answer]
    assert found["cached_tokens"] == 69
    assert found["cache_bytes"].tolist() == cache_bytes

    if name == "llama":  # what the ranks saved serves one device too
        with kvpass.load(compiled(checkpoint)) as model, model.restore(tmp_path / "saved") as sequence:
            np.testing.assert_allclose(sequence.extend(ids[70:]), expected[-1], rtol=0, atol=TINY_BOUND)
