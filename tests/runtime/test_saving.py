"""formats/N.safetensors is tiny()'s cache of random_ids(5), as version N wrote it, once and for all."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

import kvpass
from kvpass.runtime.cache.saved_file import FORMAT_VERSION
from support.commands import run_kvpass
from support.matching import TINY_BOUND
from support.texts import greedy
from support.tiny_models import load_reference, random_ids, reference_logits

IDS = random_ids(70)
ONE, TWO, THREE = (
    {"max_sequences": 3} | each for each in ({}, {"devices": 2}, {"devices": 3, "split": "tokens"})
)


def save(artifact, path, ids, keep=None):
    with kvpass.load(artifact) as model, model.new_sequence() as other, model.new_sequence() as sequence:
        other.extend([1, 2, 3])
        sequence.extend(ids)
        sequence.truncate(len(ids) if keep is None else keep)
        sequence.save(path)
    return path


def assert_continues(checkpoint, sequence, ids):
    start = len(sequence)
    logits = sequence.extend(ids[start:], all_logits=True)
    expected = reference_logits(load_reference(checkpoint), ids)[start:]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def with_manifest(artifact, folder, section, **changes):
    manifest = json.loads((shutil.copytree(artifact, folder) / "manifest.json").read_text())
    manifest[section] |= changes
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize(("length", "keep"), [(1, 0), (2, 2), (24, 24), (61, 61), (61, 50), (61, 30)])
def test_a_cache_continues_on_any_devices(mixed, compiled, tmp_path, calls, length, keep):
    for source, targets in [(TWO, [ONE, THREE]), (THREE, [TWO])]:
        path = save(compiled(mixed, **source), tmp_path / "cache", IDS[:length], keep)
        for target in targets:
            with kvpass.load(compiled(mixed, **target)) as model, model.new_sequence() as neighbour:
                neighbour.extend(IDS[:9])
                calls.clear()
                sequence = model.restore(path)
                assert len(sequence) == keep
                assert_continues(mixed, sequence, IDS)
                assert sum(map(len, calls)) == len(IDS) - keep
                assert_continues(mixed, neighbour, IDS[:12])


@pytest.mark.parametrize("count", [1, 17, 18, 40])
def test_a_restored_sequence_can_be_cropped_and_saved_again(mixed, compiled, tmp_path, count):
    path = save(compiled(mixed, **ONE), tmp_path / "cache", IDS[:61])
    with kvpass.load(compiled(mixed, **THREE)) as model:
        model.restore(path).save(path)
        sequence = model.restore(path)
        sequence.drop(count)
        assert_continues(mixed, sequence, IDS)


LATENT = {
    **{
        "kv_lora_rank": 20,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12,
        "v_head_dim": 10,
    },
    **{"num_key_value_heads": 6, "first_k_dense_replace": 2},
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "config", "first", "second"),
    [
        ("llama", {"head_dim": 40}, {"kv_repeat": 3, "devices": 2}, {"no_kernels": True, "context": 77}),
        ("mistral", {"sliding_window": 8}, {"no_kernels": True, "devices": 3}, {"context": 70}),
        ("deepseek_v3", LATENT, {"devices": 2, "split": "tokens"}, {"no_kernels": True}),
    ],
    ids=["copied heads", "ring", "latent"],
)
def test_each_form_of_cache_in_each_layout(tiny, compiled, tmp_path, model_type, config, first, second):
    checkpoint = tiny(model_type, **config)
    artifacts = [compiled(checkpoint, max_sequences=2, **options) for options in (first, second)]
    for source, target in (artifacts, artifacts[::-1]):
        with kvpass.load(target) as model:
            assert_continues(checkpoint, model.restore(save(source, tmp_path / "cache", IDS[:67])), IDS)


@pytest.mark.parametrize("kv_dtype", ["f16", pytest.param("bf16", marks=pytest.mark.full)])
def test_a_16_bit_cache_comes_back_bit_for_bit(tiny, compiled, tmp_path, kv_dtype):
    with kvpass.load(compiled(tiny(), kv_dtype=kv_dtype)) as model:
        with model.new_sequence() as sequence:
            sequence.extend(IDS)
            sequence.save(tmp_path / "cache")
            expected = sequence.extend([1])
        model.new_sequence().extend(IDS[::-1])
        np.testing.assert_array_equal(model.restore(tmp_path / "cache").extend([1]), expected)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_is_restored(tiny, talker, tmp_path, version):
    path = Path(__file__).parent / "formats" / f"{version}.safetensors"
    with safetensors.safe_open(path, "numpy") as file:
        identity = file.metadata()["model"]  # the same weights, but a config names its transformers
    with kvpass.load(with_manifest(talker, tmp_path / "artifact", "source", identity=identity)) as model:
        sequence = model.restore(path)
        assert len(sequence) == 5
        assert_continues(tiny(), sequence, [*random_ids(5), 1, 2])


def newer(path):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"format_version": str(FORMAT_VERSION + 1)}
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), metadata))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "no such file"),
        (lambda path: path.write_text("notes"), "not a saved cache"),
        (lambda path: path.write_bytes(safetensors.numpy.save({"a": np.ones(1)})), "not a saved cache"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9] + b"different"), "checksum is wrong"),
        (newer, "needs a newer kvpass"),
    ],
)
def test_a_bad_file_is_refused_and_takes_no_slot(talker, tmp_path, damage, message):
    damage(save(talker, tmp_path / "cache", IDS))
    with kvpass.load(talker) as model:
        with pytest.raises(kvpass.KVPassError, match=message):
            model.restore(tmp_path / "cache")
        assert len({model.new_sequence() for _ in range(3)}) == 3


def test_a_file_that_does_not_fit_the_artifact_is_refused(mixed, talker, compiled, tmp_path):
    path = save(talker, tmp_path / "cache", IDS)
    for artifact, message in [
        (compiled(mixed, **ONE), "from another model"),
        (with_manifest(talker, tmp_path / "a", "options", weights="bf16"), "other --weights"),
        (with_manifest(talker, tmp_path / "b", "options", kv_dtype="f16"), "another --kv-dtype"),
        (with_manifest(talker, tmp_path / "c", "interface", context=69), "holds 70 tokens"),
    ]:
        with kvpass.load(artifact) as model, pytest.raises(kvpass.KVPassError, match=message):
            model.restore(path)


def test_saving_replaces_only_a_saved_cache(talker, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for name, message in [
        ("notes", "not a saved cache"),
        (".", "not a saved cache"),
        ("a/b", "cannot write"),
    ]:
        with pytest.raises(kvpass.KVPassError, match=message):
            save(talker, tmp_path / name, IDS)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "mine"}


def test_a_prompt_cache_runs_only_what_is_new(tiny, talker, tmp_path, capsys, calls):
    flags = ["--max-tokens", 4, "--prompt-cache", tmp_path / "cache"]
    for prompt, reused in [(IDS[:50], 0), (IDS[:50], 49), (IDS[:20], 19), (IDS, 50), ([*IDS[:60], 1, 2], 60)]:
        calls.clear()
        status, out, err = run_kvpass(capsys, "generate", talker, "--prompt-ids", *prompt, *flags)
        assert (status, list(map(int, out.split()))) == (0, greedy(tiny(), prompt, 4))
        assert f"{reused} of {len(prompt)} tokens reused" in err
        assert 0 < sum(map(len, calls)) <= len(prompt) - reused + 4


@pytest.mark.full
def test_interleaved_keys_are_saved_in_the_models_own_order(tiny, compiled, tmp_path):
    folder = tiny("cohere")
    saved = safetensors.numpy.load_file(save(compiled(folder, **ONE), tmp_path / "cache", IDS))
    with torch.no_grad():
        own = load_reference(folder)(torch.tensor([IDS]), use_cache=True).cache.layers[0].keys[0]
    np.testing.assert_allclose(saved["layers.0.keys"], own, rtol=0, atol=TINY_BOUND)
