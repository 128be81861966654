"""The cache is sized at load, and takes memory only as it is used."""

import json
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvpass
from support.commands import run_kvpass
from support.matching import TINY_BOUND
from support.stored import FORMATS, needs_x86
from support.texts import greedy
from support.tiny_models import load_reference, random_ids, reference_logits


@pytest.fixture
def artifact(long_mixed, compiled):
    return compiled(long_mixed)


@pytest.mark.parametrize("sizes", [{}, {"context": 100}, {"context": 9000, "max_sequences": 5}], ids=str)
def test_a_load_allocates_what_the_plan_says(long_mixed, artifact, capsys, sizes):
    flags = [each for name, size in sizes.items() for each in ("--" + name.replace("_", "-"), size)]
    plan = json.loads(run_kvpass(capsys, "plan", long_mixed, "--json", "--kv-dtype", "f32", *flags)[1])
    with kvpass.load(artifact, **sizes) as model:
        assert model.cache_bytes == [device["cache_bytes"] for device in plan["devices"]]


def test_a_context_beyond_the_exports(long_mixed, artifact):
    ids = random_ids(4200)
    with kvpass.load(artifact, context=4200) as model:
        logits = model.new_sequence().extend(ids)
    expected = reference_logits(load_reference(long_mixed), ids)[-1]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def test_generate_makes_room_for_a_long_prompt_with_no_new_export(long_mixed, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KVPASS_CACHE", str(tmp_path))
    flags = ["generate", long_mixed, "--kv-dtype", "f32", "--max-tokens", 2, "--prompt-ids"]
    status, out, err = run_kvpass(capsys, *flags, *random_ids(4200))
    assert (status, len(out.split())) == (0, 2) and "cut short by --max-tokens" in err
    status, _, err = run_kvpass(capsys, *flags, *random_ids(60), "--context", 50, "--max-sequences", 2)
    assert status == 2 and "larger --context, up to 131072" in err and "reusing" in err


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"context": 131073}, "at most 131072"),
        ({"context": 0}, "--context must be"),
        ({"max_sequences": 1.5}, "--max-sequences must be"),
        ({"max_sequences": 10**9}, "too large"),
        ({"cache_memory": "lots"}, "--cache-memory must be a size"),
        ({"cache_memory": 100}, "must hold a page"),
    ],
    ids=str,
)
def test_bad_sizes(artifact, sizes, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.load(artifact, **sizes)


@needs_x86
def test_format_1_keeps_its_size_and_forks_by_copying():
    with pytest.raises(kvpass.KVPassError, match="format 1"):
        kvpass.load(FORMATS / "1", max_sequences=50)
    with kvpass.load(FORMATS / "1") as model:
        sequence = model.new_sequence()
        sequence.extend(range(30))
        logits = sequence.fork().extend(range(30, 42), all_logits=True)
    np.testing.assert_allclose(logits, np.load(FORMATS / "1.npy")[30:], rtol=0, atol=1e-4)


def test_sixteen_sequences_share_one_prompt(tiny, compiled):
    checkpoint, ids = tiny(max_position_embeddings=2100), random_ids(2000)
    with kvpass.load(compiled(checkpoint), max_sequences=16) as model:
        first = model.new_sequence()
        first.extend(ids)
        (alone,) = model.cache_bytes_used
        sequences = [first, *(first.fork() for _ in range(15))]
        assert model.cache_bytes_used == [alone]
        logits = model.step(sequences, range(16))
        assert model.cache_bytes_used[0] <= 1.5 * alone
    for token in (0, 15):
        expected = reference_logits(load_reference(checkpoint), [*ids, token])[-1]
        np.testing.assert_allclose(logits[token], expected, rtol=0, atol=TINY_BOUND)


def test_threads_share_calls_and_a_prompts_pages(long_mixed, artifact, calls):
    prompts = [[*random_ids(300), token] for token in range(6)]
    with kvpass.load(artifact, max_sequences=4) as model, ThreadPoolExecutor(6) as pool:
        answers = [model.generate(prompt, max_tokens=40) for prompt in prompts]
        for answer in answers:
            answer.start()
        found = list(pool.map(lambda answer: [token.id for token in answer], answers))
        assert not any(model.cache_bytes_used)
    assert found == [greedy(long_mixed, prompt, 40) for prompt in prompts]
    assert [answer.cached_tokens for answer in answers] == [0] + [300] * 5
    assert max(len(set(call)) for call in calls) == 4


def test_a_tight_cache_does_not_cut_short_an_answer_that_drafts_or_has_a_longer_file(artifact, tmp_path):
    prompt = random_ids(400)
    with kvpass.load(artifact) as model:
        expected = list(model.generate(prompt[:100], max_tokens=120))
        list(model.generate(prompt, max_tokens=0, prompt_cache=tmp_path / "saved"))
        assert len(model.restore(tmp_path / "saved")) == 400
        memory = 4 * sum(each for (each,) in model.manifest.page_bytes)
    with kvpass.load(artifact, max_sequences=2, cache_memory=memory) as model:
        for way in ({"draft": model}, {"prompt_cache": tmp_path / "saved"}):
            assert list(model.generate(prompt[:100], max_tokens=120, **way)) == expected


MEMORY = """
import sys, kvpass
with kvpass.load(sys.argv[1], context=int(sys.argv[2]), max_sequences=4) as model:
    sequence = model.new_sequence()
    sequence.extend(range(10))
    sequence.save(sys.argv[3])
    model.restore(sys.argv[3]).extend([1])
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(int(peak.split()[1]) * 1024, model.cache_bytes[0])
"""


def test_a_long_context_costs_no_memory_until_it_is_used(artifact, tmp_path):
    def measure(context):
        command = [sys.executable, "-c", MEMORY, artifact, str(context), tmp_path / "saved"]
        return map(int, subprocess.check_output(command).split())

    (short, _), (long, allocated) = measure(512), measure(131072)
    assert allocated > 2**26 and long - short < 2**23


def test_all_logits_are_not_held_twice(tiny, compiled):
    checkpoint = tiny(vocab_size=16384, num_hidden_layers=1, max_position_embeddings=1024)
    with kvpass.load(compiled(checkpoint)) as model:
        sequence = model.new_sequence()
        tracemalloc.start()
        logits = sequence.extend(random_ids(1000), all_logits=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    # IREE's buffer of a call's logits is not traced, and is as large as the copy of it that is.
    assert logits.nbytes + 2 * (peak - logits.nbytes) <= 1.25 * logits.nbytes
    expected = reference_logits(load_reference(checkpoint), random_ids(1000))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)
