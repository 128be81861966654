"""Recurrent state, chunked attention and shared caches in compiled models, against transformers."""

import numpy as np
import pytest
import safetensors.numpy

import kvpass
from kvpass.runtime.cache import saved_file
from support.commands import run_tool
from support.matching import TINY_BOUND, assert_matches
from support.tiny_models import load_reference, random_ids, reference_logits


def assert_close(logits, checkpoint, ids):
    expected = reference_logits(load_reference(checkpoint), ids)[-1]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def test_state_moves_between_layouts_and_generated_code(hybrid, compiled, tmp_path, calls):
    ids, file = random_ids(113), tmp_path / "saved"
    with kvpass.load(compiled(hybrid)) as model, model.new_sequence() as sequence:
        sequence.extend(ids[:110])
        sequence.save(file)
    for length, options in [(111, {"devices": 2, "no_kernels": True}), (112, {})]:
        with kvpass.load(compiled(hybrid, **options)) as model, model.restore(file) as sequence:
            calls.clear()
            assert_close(sequence.extend(ids[length - 1 : length]), hybrid, ids[:length])
            sequence.save(file)
            sequence.truncate(99)
            assert_close(sequence.extend([5]), hybrid, [*ids[:99], 5])
            assert list(map(len, calls)) == [1, 4]  # the file has the snapshot at 96 too


@pytest.mark.parametrize("name", ["states.9.1", "states.10.0"])
def test_a_saved_state_of_another_shape_or_length_is_refused(hybrid, compiled, tmp_path, name):
    file = tmp_path / "saved"
    with kvpass.load(compiled(hybrid)) as model:
        with model.new_sequence() as sequence:
            sequence.extend(random_ids(9))
            sequence.save(file)
        with safetensors.safe_open(file, "numpy") as opened:
            metadata = opened.metadata()
        tensors = safetensors.numpy.load_file(file)
        tensors[name] = tensors["states.9.0"]
        safetensors.numpy.save_file(tensors, file, metadata | {"crc32": saved_file._checksum(tensors)})
        with pytest.raises(kvpass.KVPassError, match="shapes of this model's recurrent state"):
            model.restore(file)


def test_prefixes_prompt_caches_and_drafts_change_no_token(hybrid, compiled, tmp_path):
    shared, reference = random_ids(100), load_reference(hybrid)
    with kvpass.load(compiled(hybrid)) as model, kvpass.load(compiled(hybrid)) as draft:
        for seed, cached, options in [
            (1, 0, {"prompt_lookup": True}),
            (2, 96, {"draft": draft}),
            (3, 100, {}),
            (4, 0, {"prompt_cache": tmp_path / "prompt"}),
            (4, 139, {"prompt_cache": tmp_path / "prompt"}),
        ]:
            prompt = shared + random_ids(40, seed)
            answer = model.generate(prompt, max_tokens=30, **options)
            ids = [token.id for token in answer]
            logits = reference_logits(reference, prompt + ids)[len(prompt) - 1 : -1]
            assert (logits.max(-1) - logits[range(30), ids]).max() < TINY_BOUND
            assert answer.cached_tokens == cached


def test_stock_tools_run_a_model_with_state(hybrid, compiled, tmp_path):
    folder = compiled(hybrid)
    run_tool("iree-run-module", "--flagfile=prefill.flags", f"--output=@{tmp_path}/out.npy", cwd=folder)
    assert_close(np.load(tmp_path / "out.npy")[0], hybrid, range(64))


def test_the_default_cache_is_what_the_plan_says_and_within_its_bound(hybrid, compiled):
    assert_matches(compiled, hybrid, kv_dtype="f16", max_sequences=3)


@pytest.mark.parametrize(
    ("fixture", "kind"), [("hybrid", "recurrent state"), ("in_chunks", "chunked attention")]
)
def test_sink_tokens_are_refused(request, compiled, fixture, kind):
    with (
        kvpass.load(compiled(request.getfixturevalue(fixture))) as model,
        pytest.raises(kvpass.KVPassError, match=kind),
    ):
        model.new_sequence(sink_tokens=4)


def test_the_pages_behind_a_chunk_are_freed(in_chunks, compiled):
    ids, held = random_ids(420), []
    with kvpass.load(compiled(in_chunks)) as model, model.new_sequence() as sequence:
        (page,) = model.manifest.page_bytes[0]
        for end in (390, 420):
            assert_close(sequence.extend(ids[len(sequence) : end]), in_chunks, ids[:end])
            held.append(model.cache_bytes_used[0] // page - 7)  # less the full layer's
    assert held == [3, 1]  # tokens 256 to 447, and then 384 to 447


@pytest.mark.full
def test_layers_that_share_a_cache_store_nothing_and_run_only_for_wanted_rows(sharing, compiled):
    ids = random_ids(150)
    with kvpass.load(compiled(sharing, devices=2)) as model, model.new_sequence() as sequence:
        assert {each.layer for each in model.manifest.caches} == {0, 1}
        assert_close(sequence.extend(ids), sharing, ids)
