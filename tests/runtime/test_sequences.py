import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvpass
from support.matching import TINY_BOUND
from support.tiny_models import VOCABULARY, load_reference, random_ids, reference_logits

CONTEXT = 1100


@pytest.fixture
def model(tiny, compiled):
    with kvpass.load(compiled(tiny(), context=CONTEXT, max_sequences=3), threads=2) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def assert_logits(tiny):
    reference = load_reference(tiny())

    def check(logits, ids):
        """`logits` are those of the last of `ids`, or the last few."""
        assert logits.dtype == np.float32
        rows = np.atleast_2d(logits)
        np.testing.assert_allclose(
            rows, reference_logits(reference, ids)[-len(rows) :], rtol=0, atol=TINY_BOUND
        )

    return check


@pytest.mark.parametrize("length", [1, 2, 13, 512, 513, CONTEXT])
def test_a_prompt_of_any_length(model, assert_logits, length):
    ids = random_ids(length)
    for all_logits, shape in [(False, (VOCABULARY,)), (True, (length, VOCABULARY))]:
        with model.new_sequence() as sequence:
            logits = sequence.extend(ids, all_logits=all_logits)
            assert (logits.shape, len(sequence)) == (shape, length)
            assert_logits(logits, ids)


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor, iter])
def test_ids_in_any_container(model, assert_logits, convert):
    assert_logits(model.new_sequence().extend(convert([3, 4, 5])), [3, 4, 5])


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, VOCABULARY], "from 0 to 100, not 101"),
        ([1, -1], "not -1"),
        ([1.5], "not 1.5"),
        ([[1]], r"not \[1\]"),
        ("text", "list of whole numbers"),
        (7, "list of whole numbers"),
        ([], "no tokens"),
        ([1] * (CONTEXT - 4), "context of 1100 tokens is full"),
    ],
)
def test_a_refused_call_changes_nothing(model, assert_logits, ids, message):
    sequence = model.new_sequence()
    sequence.extend([9, 8, 7, 6, 5])
    with pytest.raises(kvpass.KVPassError, match=message):
        sequence.extend(ids)
    assert len(sequence) == 5
    assert_logits(sequence.extend([4]), [9, 8, 7, 6, 5, 4])


def test_cropping(model, assert_logits):
    sequence, ids = model.new_sequence(), random_ids(50)
    sequence.extend(ids)
    sequence.drop(0)
    sequence.drop(7)
    assert_logits(sequence.extend([1, 2]), [*ids[:43], 1, 2])
    for crop in (lambda: sequence.drop(46), lambda: sequence.truncate(46), lambda: sequence.truncate(-1)):
        with pytest.raises(kvpass.KVPassError, match="from 0 to 45"):
            crop()
    sequence.truncate(0)
    assert_logits(sequence.extend([3]), [3])


@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("llama", {}, {"context": CONTEXT, "max_sequences": 3}),
        pytest.param(
            "llama",
            {"num_hidden_layers": 1},
            {"max_sequences": 3, "no_kernels": True},
            marks=pytest.mark.full,
        ),
        ("llama", {}, {"max_sequences": 3, "devices": 3, "split": "tokens"}),
    ],
    ids=["kernels", "generated code", "split by tokens"],
)
def test_sequences_of_different_lengths_step_together(tiny, compiled, model_type, config, options):
    folder = tiny(model_type, **config)
    texts = [random_ids(length, seed=length) for length in (2, 40, 11)]
    with kvpass.load(compiled(folder, **options)) as model:
        sequences = [model.new_sequence() for _ in texts]
        for sequence, ids in zip(sequences, texts, strict=True):
            sequence.extend(ids[:-1])
        logits = model.step(sequences[::-1], [ids[-1] for ids in texts[::-1]])[::-1]
    expected = [reference_logits(load_reference(folder), ids)[-1] for ids in texts]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def test_slots_run_out_and_come_back(model):
    sequences = [model.new_sequence() for _ in range(3)]
    with pytest.raises(kvpass.KVPassError, match="--max-sequences"):
        model.new_sequence()
    with pytest.raises(kvpass.KVPassError, match="no sequence twice"):
        model.step([sequences[0]] * 2, [1, 2])
    sequences[1].close()
    replacement = model.new_sequence()
    sequences[1].close()
    assert replacement.extend([1]).shape == (VOCABULARY,)
    with pytest.raises(kvpass.KVPassError, match="sequence is closed"):
        sequences[1].extend([1])
    model.close()
    with pytest.raises(kvpass.KVPassError, match="model is closed"):
        replacement.extend([1])


def test_calls_from_several_threads(model, assert_logits):
    def decode(seed):
        with model.new_sequence() as sequence:
            return np.array([sequence.extend([token]) for token in random_ids(30, seed)])

    with ThreadPoolExecutor(3) as pool:
        for seed, logits in enumerate(pool.map(decode, range(3))):
            assert_logits(logits, random_ids(30, seed))


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(tiny, compiled, assert_logits, threads):
    with kvpass.load(compiled(tiny()), threads=threads) as model:
        assert_logits(model.new_sequence().extend(random_ids(70), all_logits=True), random_ids(70))


def test_running_imports_no_compiler_and_exits_cleanly_without_closing(tiny, compiled):
    program = f"""
import sys, kvpass
model = kvpass.load({str(compiled(tiny()))!r})
tokens = model.generate([1, 2, 3])
next(tokens)
print([name for name in ("torch", "transformers", "iree.compiler") if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")
