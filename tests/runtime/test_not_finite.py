"""Numbers that are not finite never become text, and spoil only their own sequence."""

import gc
import json

import numpy as np
import pytest

import kvpass
from support.commands import run_kvpass, run_tool
from support.families import FAMILIES
from support.not_finite import GOOD, assert_refused_without_a_trace, refused
from support.overflows import (
    BAD,
    one_logit_is_nan,
    overflowing_key,
    overflowing_last_value,
    overflowing_value,
)


@pytest.fixture
def ringed(tiny, changed, compiled):
    checkpoint = changed(tiny("mistral", sliding_window=8), overflowing_last_value)
    return compiled(checkpoint, kv_dtype="f16", max_sequences=2)


@pytest.fixture
def plain(tiny, changed, compiled):
    return compiled(changed(tiny(), overflowing_value), kv_dtype="f16", max_sequences=2)


@pytest.mark.parametrize(
    "options",
    [{}, {"no_kernels": True}, pytest.param({"devices": 3, "split": "tokens"}, marks=pytest.mark.full)],
    ids=str,
)
def test_a_soft_cap_does_not_hide_an_overflowing_key(tiny, changed, compiled, options):
    checkpoint = changed(tiny("gemma2", **FAMILIES["gemma2"][1]), overflowing_key)
    assert_refused_without_a_trace(compiled(checkpoint, kv_dtype="f16", **options), [1, 24, 40])


def test_a_ring_at_any_point_of_its_lap_and_an_overflow_that_leaves_the_window(ringed):
    assert_refused_without_a_trace(ringed, range(1, 60))


@pytest.mark.parametrize("name", ["plain", "ringed"])
@pytest.mark.parametrize("length", [80, 96, 101, 120])
def test_a_refused_call_evicts_nothing(request, name, length):
    text = (GOOD * 2)[:length]
    with kvpass.load(request.getfixturevalue(name)) as model:
        sequence, untouched = (model.new_sequence(sink_tokens=4) for _ in range(2))
        for each in (sequence, untouched):
            each.extend(text)
        for call in ([*GOOD[:30], BAD], [BAD]):
            with refused():
                sequence.extend(call)
        with refused():
            model.step([untouched, sequence], [1, BAD])
        assert len(sequence) == len(untouched) == length
        expected, logits = (each.extend(GOOD[:20], all_logits=True) for each in (untouched, sequence))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-2 if length == 80 else 0)


def test_a_step_names_the_sequence_and_its_neighbour_goes_on(plain):
    with kvpass.load(plain) as model:
        first, second = model.new_sequence(), model.new_sequence()
        with pytest.raises(kvpass.KVPassError, match=r"^of sequences\[1\], the logits"):
            model.step([first, second], [5, BAD])
        logits = model.step([first, second], [5, 5])
    np.testing.assert_array_equal(logits[0], logits[1])


@pytest.mark.parametrize("name", ["plain", "ringed"])
@pytest.mark.parametrize("flags", [[], ["--temp", 0.1, "--seed", 1]], ids=str)
def test_one_prompt_of_many_fails_alone(request, tmp_path, capsys, name, flags):
    def answers(prompts):
        (tmp_path / "in").write_text("\n".join(map(json.dumps, prompts)))
        artifact = request.getfixturevalue(name)
        status, out, err = run_kvpass(
            capsys, "generate", artifact, "--prompts", tmp_path / "in", "--max-tokens", 2, *flags
        )
        return status, [json.loads(line) for line in out.splitlines()], err

    good = [GOOD[:40], GOOD[5:7], GOOD[9:30]]
    status, found, err = answers([good[0], [*GOOD[:20], BAD, *GOOD[:20]], good[1], [BAD], good[2]])
    assert status == 2 and "2 of the prompts failed" in err and "in:2" in err
    assert found[::2] == answers(good)[1]
    for each in found[1::2]:
        assert (each["finish"], each["token_ids"]) == ("error", []) and "not numbers" in each["error"]


def test_a_guess_that_overflows_costs_only_speed(plain, monkeypatch):
    with kvpass.load(plain) as model:
        expected = list(model.generate(GOOD[:9], max_tokens=3))
        monkeypatch.setattr("kvpass.runtime.decoding.speculation.Speculation.propose", lambda *_: [BAD])
        assert list(model.generate(GOOD[:9], max_tokens=3, prompt_lookup=True)) == expected


def test_a_nan_in_any_logit(tiny, changed, compiled):
    artifact = compiled(changed(tiny(num_hidden_layers=1), one_logit_is_nan))
    with kvpass.load(artifact) as model:
        for call in (
            lambda: model.new_sequence().extend([1, 2]),
            lambda: next(model.generate([1])),
            lambda: next(model.generate([1, 2], temperature=1)),
        ):
            with refused():
                call()
            gc.collect()  # which frees the slot of a sequence that the traceback held
    flags = ["--device=local-task", "--module=model.vmfb", "--parameters=model=model.irpa"]
    done = run_tool(
        "iree-run-module", *flags, "--function=run_initialize", "--input=1x2xi64=1,2", cwd=artifact
    )
    assert "1x1xi64=[-1]" in done.stdout
