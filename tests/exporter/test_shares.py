"""Tiny random models on unequal devices, against transformers."""

import shlex

import numpy as np
import pytest

import kvpass
from kvpass.artifact.integrity import export_command
from kvpass.artifact.manifest import read_manifest
from support.families import FAMILIES
from support.matching import TINY_BOUND, assert_matches
from support.tiny_models import load_reference, random_ids, reference_logits

BIASED = {"head_dim": 8, "attention_bias": True, "mlp_bias": True}
MODELS = FAMILIES | {
    "9/3": ("llama", BIASED | {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}),
    "7/1": ("llama", BIASED | {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 28}),
}
BY_TOKENS = {"shares": "2,1", "split": "tokens"}


def checkpoint(tiny, name):
    model_type, config = MODELS[name]
    return tiny(model_type, **config)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("7/1", BY_TOKENS),
        full("7/1", {"shares": "1,2,4"}),
        full("9/3", {"shares": "1,2,4"}),
        full("9/3", {"shares": "1,2,4", "split": "tokens"}),
        full("deepseek_v3", {"shares": "1,2"}),
        full("deepseek_v3", {"shares": "1,2", "split": "tokens"}),
        full("mixtral", {"shares": "3,1"}),
        full("qwen3_next", {"shares": "1,2,4"}),
        full("qwen3_next", {"shares": "1,40"}),  # the first device has none of the scan's heads
        full("lfm2", {"shares": "3,1"}),
        full("granitemoehybrid", {"shares": "1,3", "split": "tokens"}),
        full("bloom", {"shares": "1,3", "split": "tokens"}),
        full("gpt_oss", BY_TOKENS | {"no_kernels": True}),
        full("gemma4", BY_TOKENS),
        full("mistral", {"shares": "1,2,3", "split": "tokens"}),  # one layer's groups have pages of two sizes
    ],
    ids=str,
)
def test_unequal_shares(tiny, compiled, caplog, name, options):
    assert_matches(compiled, checkpoint(tiny, name), **options)
    assert "the trace has" not in caplog.text


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("7/1", [BY_TOKENS, BY_TOKENS]),
        full("7/1", [BY_TOKENS, {"shares": "1,2,4"}, {}, BY_TOKENS]),
        full("mistral", [{}, {"shares": "1,2,3", "split": "tokens"}, {}]),
        full("qwen3_next", [{"shares": "1,2,4"}, {"shares": "1,40"}, {"shares": "1,2,4"}]),
    ],
    ids=str,
)
def test_a_saved_cache_moves_between_layouts(tiny, compiled, tmp_path, name, layouts):
    folder, ids, file = checkpoint(tiny, name), random_ids(90), tmp_path / "saved"
    expected = reference_logits(load_reference(folder), ids)
    for number, options in enumerate(layouts):
        with (
            kvpass.load(compiled(folder, **options)) as model,
            model.restore(file) if number else model.new_sequence() as sequence,
        ):
            logits = sequence.extend(ids[len(sequence) : 70 + 5 * number])
            np.testing.assert_allclose(logits, expected[len(sequence) - 1], rtol=0, atol=TINY_BOUND)
            sequence.save(file)


def test_the_command_that_exports_again_has_the_shares(tiny, compiled):
    folder = compiled(checkpoint(tiny, "7/1"), **BY_TOKENS)
    assert "--shares=2,1" in shlex.split(export_command(folder, read_manifest(folder)))
