"""bf16 weights in 12 bits, through a whole export."""

import pytest
import torch
from iree.runtime import ParameterIndex

import kvpass
from support.matching import assert_matches

SIZES = {"hidden_size": 192, "intermediate_size": 320, "vocab_size": 192, "dtype": torch.bfloat16}
DOWN = "model.layers.0.mlp.down_proj.weight"


def stored_bytes(artifact, name=""):
    index = ParameterIndex()
    index.load(str(artifact / "model.irpa"))
    return sum(entry.length for key, entry in index.items() if key.startswith(name))


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("mixtral", {}, {}),
        pytest.param("llama", {}, {"devices": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_an_artifact_is_nearly_a_quarter_smaller_and_matches(tiny, compiled, family, config, options):
    model = tiny(family, **SIZES, **config)
    assert_matches(compiled, model, **options)
    planned = sum(device["weight_bytes"] for device in kvpass.plan(model, **options).as_dict()["devices"])
    assert stored_bytes(compiled(model, **options)) < 0.8 * planned


def with_many_tiny_weights(tensors):
    tensors[DOWN][:, ::9] *= 2.0**-20


def test_a_matrix_with_many_exceptions_stays_in_16_bits(tiny, changed, compiled):
    model = changed(tiny(**SIZES), with_many_tiny_weights)
    assert_matches(compiled, model)
    assert stored_bytes(compiled(model), DOWN) == 2 * 192 * 320
    assert stored_bytes(compiled(model), DOWN.replace("0", "1")) < 0.77 * 2 * 192 * 320
