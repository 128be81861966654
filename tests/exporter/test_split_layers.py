"""Tiny random models with a run of layers on each device, against transformers."""

import gzip
import re

import numpy as np
import pytest

import kvpass
from support.families import FAMILIES, GEMMA4_IN_STAGES
from support.matching import TINY_BOUND, assert_matches
from support.tiny_models import load_reference, random_ids, reference_logits

_MAMBA = {"mamba_d_ssm": 48, "mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 16}
MODELS = FAMILIES | {
    "9/3": (
        "llama",
        {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36, "num_hidden_layers": 4},
    ),
    "7/1": (
        "llama",
        {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 28, "tie_word_embeddings": True},
    ),
    "sharing": GEMMA4_IN_STAGES,
    "state last": (
        "qwen3_next",
        FAMILIES["qwen3_next"][1] | {"layer_types": ["full_attention", "linear_attention"]},
    ),
    "parallel hybrid": ("falcon_h1", _MAMBA),
}
TWO = {"devices": 2, "split": "layers"}


def checkpoint(tiny, name):
    model_type, config = MODELS[name]
    return tiny(model_type, **config)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", TWO),
        full("qwen3_next", TWO),  # the first device has state, and no cache
        full("9/3", {"shares": "1,2,1", "split": "layers"}),
        full("7/1", TWO | {"no_kernels": True, "kv_repeat": 7}),
        full("deepseek_v3", TWO),
        full("mixtral", TWO),
        full("sharing", {"devices": 3, "split": "layers"}),
        full("lfm2", TWO),
        full("state last", TWO),
        full("parallel hybrid", TWO),
        full("opt, 350M layout", TWO),
    ],
    ids=str,
)
def test_a_run_of_layers_on_each_device(tiny, compiled, caplog, name, options):
    assert_matches(compiled, checkpoint(tiny, name), **options)
    assert "the trace has" not in caplog.text


def test_only_the_residual_stream_crosses(tiny, compiled):
    text = gzip.decompress(
        (compiled(checkpoint(tiny, "llama"), **TWO) / "model.mlir.gz").read_bytes()
    ).decode()
    decoder = re.search(r"(?s)@decoder\(.*?util\.return", text)[0]
    crossing = re.findall(r"flow\.tensor\.transfer (%\w+) : tensor<(\S+)xf32>.*@(d\d)", decoder)
    # The first is the function's argument, which is on that device already.
    assert [each[1:] for each in crossing] == [("1x?x48", "d0"), ("1x?x48", "d1"), ("1x?x48", "d0")]


@pytest.mark.full
def test_sequences_and_their_saved_state_move_between_splits(tiny, compiled, tmp_path):
    folder, ids, file = checkpoint(tiny, "qwen3_next"), random_ids(80), tmp_path / "saved"
    expected = reference_logits(load_reference(folder), ids)
    for number, options in enumerate([TWO, {}, TWO]):
        with (
            kvpass.load(compiled(folder, **options), max_sequences=2) as model,
            model.restore(file) if number else model.new_sequence() as sequence,
        ):
            sequence.extend(ids[len(sequence) : (end := 70 + 3 * number)])
            with sequence.fork() as other:
                other.truncate(end - 2)
                logits = model.step([sequence, other], [ids[end], ids[end - 2]])
            np.testing.assert_allclose(logits, expected[[end, end - 2]], rtol=0, atol=TINY_BOUND)
            sequence.save(file)


def test_more_devices_than_layers(tiny):
    with pytest.raises(kvpass.KVPassError, match="cannot split the layers among 3 devices"):
        kvpass.export_model(tiny(), devices=3, split="layers")
