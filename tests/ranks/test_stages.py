"""Micro-batches, by which the stages of `--split layers` overlap; and each device's threads."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvpass
from kvpass.cache_spec import CHUNK_TOKENS, Pool
from kvpass.runtime.device.batch import Inputs
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.device.stages import Stages
from kvpass.runtime.device.workers import threads_by_shares
from support.families import FAMILIES, GEMMA4_IN_STAGES
from support.matching import TINY_BOUND
from support.tiny_models import load_reference, random_ids, reference_logits


def stages(count, window=0):
    return Stages(
        SimpleNamespace(
            interface=SimpleNamespace(devices=count),
            target=SimpleNamespace(is_host=True),
            pools=[Pool(window, 64)],
        )
    )


@settings(max_examples=40, deadline=None)
@given(st.integers(2, 80), st.integers(1, 8192), st.sets(st.integers(0, 8191), max_size=9))
def test_micro_batches_hold_every_token_and_row_once(count, length, rows):
    tokens, rows = list(range(length)), sorted({row % length for row in rows} | {length - 1})
    parts = stages(count).cut(Inputs(*[tokens] * 4, rows))
    assert [token for part in parts for token in part.inputs.tokens] == tokens
    assert [part.inputs.tokens[row] for part in parts for row in part.inputs.rows[: part.rows]] == rows
    for part in parts:
        assert 0 <= part.inputs.rows[-1] < len(part.inputs.tokens) <= CHUNK_TOKENS


def test_few_tokens_stay_together_and_sliding_layers_keep_short_steps():
    assert [len(stages(2).cut(Inputs(*[[0] * n] * 4, [0]))) for n in (1, 16, 64, 2048)] == [1, 1, 2, 11]
    assert [stages(2).step_tokens, stages(2, window=128).step_tokens] == [2048, CHUNK_TOKENS]


@pytest.mark.parametrize(
    ("total", "shares", "expected"),
    [(7, [1, 2, 4], [1, 2, 4]), (2, [1, 2, 4], [1, 1, 1]), (5, [1, 1], [3, 2]), (400, [1, 9], [145, 255])],
)
def test_threads_follow_the_shares(total, shares, expected):
    assert threads_by_shares(total, shares) == expected


@pytest.mark.parametrize(
    ("name", "length", "options"),
    [
        ("llama", 90, {}),
        pytest.param("llama", 700, {}, marks=pytest.mark.full),
        pytest.param("llama", 700, {"no_kernels": True}, marks=pytest.mark.full),
        pytest.param("qwen3_next", 700, {}, marks=pytest.mark.full),
        pytest.param("gemma4", 700, {}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_the_stages_of_one_module_overlap(tiny, compiled, monkeypatch, name, length, options):
    longer = {"max_position_embeddings": 1024} if length > 96 else {}
    model_type, config = GEMMA4_IN_STAGES if name == "gemma4" else FAMILIES[name]
    checkpoint = tiny(model_type, **config | longer)
    ids, counts, overlap = random_ids(length), [], Engine._overlap

    def counting(engine, parts, greedy):
        counts.append(len(parts))
        return overlap(engine, parts, greedy)

    monkeypatch.setattr(Engine, "_overlap", counting)
    expected = reference_logits(reference := load_reference(checkpoint), ids)
    artifact = compiled(checkpoint, devices=2, split="layers", **options)
    with kvpass.load(artifact, threads=2, max_sequences=64) as model:
        with model.new_sequence() as sequence:
            found = [sequence.extend(ids[:-50])[None], sequence.extend(ids[-50:-1], all_logits=True)]
            found.append(sequence.extend(ids[-1:])[None])
        np.testing.assert_allclose(np.concatenate(found), expected[-51:], rtol=0, atol=TINY_BOUND)
        assert next(model.generate(ids, max_tokens=1)).id == expected[-1].argmax()
        assert len(counts) >= 3 and min(counts) >= 2

        counts.clear()
        sequences = [model.new_sequence() for _ in range(64)]
        model.step(sequences, ids[:64])
        found = model.step(sequences, ids[-64:])
        assert counts == [2, 2]
    for at in (0, 31, 32, 63):
        pair = reference_logits(reference, [ids[at], ids[at - 64]])
        np.testing.assert_allclose(found[at], pair[-1], rtol=0, atol=TINY_BOUND)
