import ctypes
import itertools
import resource
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kvpass
from support.matching import TINY_BOUND
from support.streaming_llm import streaming_logits
from support.texts import PASSAGE
from support.tiny_models import load_reference, random_ids, reference_logits

CONTEXT = 96
IDS = random_ids(10 * CONTEXT)


def in_uneven_calls(sequence, ids):
    cuts = itertools.accumulate(itertools.cycle([130, 1, 1, 1, 7, 1, 23]), initial=0)
    runs = itertools.takewhile(len, (ids[start:end] for start, end in itertools.pairwise(cuts)))
    return np.concatenate([sequence.extend(run, all_logits=True) for run in runs])


@pytest.mark.parametrize(
    ("has_ring", "options", "sinks", "evicted_at_once", "length"),
    [
        (False, {}, 4, 5, 10 * CONTEXT),
        (False, {}, 0, 6, 150),
        (False, {}, 70, 1, 150),
        (True, {"devices": 2}, 4, 5, 200),
        (True, {"devices": 3, "split": "tokens"}, 92, 1, 130),
        pytest.param(True, {"no_kernels": True}, 4, 5, 200, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_against_streaming_llm(talking, mixed, compiled, has_ring, options, sinks, evicted_at_once, length):
    checkpoint = mixed if has_ring else talking
    with kvpass.load(compiled(checkpoint, max_sequences=3, **options)) as model, model.new_sequence():
        sequence = model.new_sequence(sink_tokens=sinks)
        logits = in_uneven_calls(sequence, IDS[:length])
        assert len(sequence) == length
    expected = streaming_logits(load_reference(checkpoint), IDS[:length], CONTEXT, sinks, evicted_at_once)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def test_an_eviction_moves_keys_without_rounding_them(tiny, compiled):
    with kvpass.load(compiled(tiny(), kv_dtype="f16")) as model:
        sequence = model.new_sequence(sink_tokens=4)
        sequence.extend(IDS[:CONTEXT])
        before = model.cache.store.read(sequence.history.slot, 1, range(54, CONTEXT))
        sequence.extend(IDS[:50])
        np.testing.assert_equal(
            model.cache.store.read(sequence.history.slot, 1, range(4, CONTEXT - 50)), before
        )


def test_crops_and_steps(tiny, talker, tmp_path):
    reference = load_reference(tiny())
    expected = streaming_logits(reference, IDS[:108], CONTEXT, 4, 5)
    with kvpass.load(talker) as model:
        sequence, other = model.new_sequence(sink_tokens=4), model.new_sequence()
        sequence.extend([*IDS[:101], 1, 2, 3])  # the last eviction came after 101 tokens
        for refused in (
            lambda: sequence.truncate(100),
            lambda: sequence.drop(4),
            lambda: sequence.truncate(3),
        ):
            with pytest.raises(kvpass.KVPassError, match="past an eviction: keep at least 101"):
                refused()
        with pytest.raises(kvpass.KVPassError, match="evicted tokens cannot be saved"):
            sequence.save(tmp_path / "cache")
        sequence.drop(3)
        logits = np.array([model.step([sequence, other], [IDS[101 + n], IDS[n]]) for n in range(7)])
        np.testing.assert_allclose(logits[:, 0], expected[101:], rtol=0, atol=TINY_BOUND)
        np.testing.assert_allclose(logits[:, 1], expected[:7], rtol=0, atol=TINY_BOUND)
        sequence.truncate(0)
        assert len(sequence) == 0
        np.testing.assert_allclose(sequence.extend(IDS[:9]), expected[8], rtol=0, atol=TINY_BOUND)


def test_before_any_eviction_it_is_saved_like_any_other(mixed, compiled, tmp_path):
    with kvpass.load(compiled(mixed, max_sequences=3)) as model:
        sequence = model.new_sequence(sink_tokens=4)
        sequence.extend(IDS[:CONTEXT])
        sequence.truncate(40)
        sequence.save(tmp_path / "cache")
        logits = model.restore(tmp_path / "cache").extend(IDS[40:41])
    expected = reference_logits(load_reference(mixed), IDS[:41])[-1]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def test_at_the_largest_shift_the_tokens_held_start_again_from_position_0(tiny, talker):
    with kvpass.load(talker) as model:
        model.cache.manifest = replace(
            model.manifest, interface=replace(model.manifest.interface, largest_shift=12)
        )
        logits = model.new_sequence(sink_tokens=4).extend(IDS[:107])
    expected = reference_logits(load_reference(tiny()), IDS[:4] + IDS[19:107])[-1]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def test_sinks_must_leave_room_for_other_tokens(talker):
    with kvpass.load(talker) as model, pytest.raises(kvpass.KVPassError, match="from 0 to 94, not 95"):
        model.new_sequence(sink_tokens=95)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt2", {"num_key_value_heads": 6}),
        ("hunyuan_v1_dense", {"head_dim": 8}),
        pytest.param("ministral3", {}, marks=pytest.mark.full),
    ],
    ids=["learned positions", "a norm after RoPE", "RoPE, and queries scaled by their position"],
)
def test_positions_that_cannot_be_shifted_are_refused(tiny, compiled, model_type, config):
    model = kvpass.load(compiled(tiny(model_type, num_hidden_layers=1, **config)))
    with model, pytest.raises(kvpass.KVPassError, match="positions that can be shifted"):
        model.new_sequence(sink_tokens=4)


@pytest.mark.full
def test_ten_contexts_of_a_real_model_take_no_more_memory_and_lose_nothing(compiled):
    context = 256
    with kvpass.load(
        compiled("HuggingFaceTB/SmolLM2-135M-Instruct", context=context, kv_dtype="f16")
    ) as model:
        # The same text in each lap, and too long for any of it to be in the cache when it comes again.
        ids = model.tokenizer.encode(PASSAGE, raw=True)
        assert len(ids) > context + 20
        sequence, losses, pages = model.new_sequence(sink_tokens=4), [], []
        while len(sequence) < 10 * context + len(ids):
            logits = sequence.extend(ids, all_logits=True)[:-1]
            losses.append(np.mean(np.logaddexp.reduce(logits, 1) - logits[range(len(logits)), ids[1:]]))
            del logits
            ctypes.CDLL(None).malloc_trim(0)  # or whole freed arrays of logits count in some laps
            pages.append(int(Path("/proc/self/statm").read_text().split()[1]))
    assert max(losses) < losses[0] + 0.2 and np.ptp(losses[1:]) < 0.1
    assert (max(pages[2:]) - pages[1]) * resource.getpagesize() < 20e6
