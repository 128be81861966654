"""Tiny random models on several ranks, against transformers."""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import kvpass
from support.families import FAMILIES, GEMMA4_IN_STAGES
from support.matching import PLACEMENT_KEYS, TINY_BOUND
from support.ranks import launch
from support.tiny_models import load_reference, random_ids, reference_logits

_MAMBA = {"mamba_d_ssm": 48, "mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 16}
_THREE_LAYERS = {"num_hidden_layers": 3}
_HYBRID_LAYERS = ["linear_attention", "full_attention", "linear_attention"]
MODELS = FAMILIES | {
    "9/3": (
        "llama",
        {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36, "num_hidden_layers": 3},
    ),
    "7/1": (
        "llama",
        {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 28, "tie_word_embeddings": True}
        | _THREE_LAYERS,
    ),
    "latent": ("deepseek_v3", FAMILIES["deepseek_v3"][1] | _THREE_LAYERS),
    "experts": ("mixtral", FAMILIES["mixtral"][1] | _THREE_LAYERS),
    "hybrid": ("qwen3_next", FAMILIES["qwen3_next"][1] | _THREE_LAYERS | {"layer_types": _HYBRID_LAYERS}),
    "gemma4 in stages": GEMMA4_IN_STAGES,
    "norm across heads": ("olmo2", {}),
    "parallel hybrid": ("falcon_h1", _MAMBA),
}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def _each_split_on_two_and_three_ranks():
    """For each model and split, one of the two has unequal shares."""
    models = ["9/3", "7/1", "latent", "experts", "hybrid"]
    for number, (name, split) in enumerate(product(models, ["heads", "tokens", "layers"])):
        for shares in ("2,1", "1,1,1") if number % 2 else ("1,1", "1,2,4"):
            yield name, {"shares": shares, "split": split}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"devices": 2}),
        *(full(*each) for each in _each_split_on_two_and_three_ranks()),
        full("7/1", {"devices": 2, "no_kernels": True}),
        full("7/1", {"devices": 2, "split": "layers", "no_kernels": True}),
        full("qwen3_next", {"devices": 2, "split": "layers"}),  # rank 0 has state, and no cache
        full("gemma4", {"devices": 2, "split": "tokens"}),
        full("gemma4 in stages", {"devices": 2, "split": "layers"}),  # with inputs for single layers
        full("norm across heads", {"devices": 2}),
        full("parallel hybrid", {"devices": 2}),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(map(str, each.values())).replace(",", ":"),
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
    for at in (0, 36, 37, 73):
        pair = reference_logits(reference, [ids[at], ids[-1 - at]])
        np.testing.assert_allclose(found["pairs"][at], pair[-1], rtol=0, atol=TINY_BOUND)
    answer = found["drafted"].tolist()
    assert reference_logits(reference, ids[:70] + answer)[69:75].argmax(-1).tolist() == answer
    assert found["answers"].tolist() == [answer, answer]
    assert found["cached_tokens"] == 69
    assert found["cache_bytes"].tolist() == cache_bytes

    if name == "llama":  # what the ranks saved serves one device too
        with kvpass.load(compiled(checkpoint)) as model, model.restore(tmp_path / "saved") as sequence:
            np.testing.assert_allclose(sequence.extend(ids[70:]), expected[-1], rtol=0, atol=TINY_BOUND)
