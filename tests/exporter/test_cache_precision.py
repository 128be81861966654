"""`--kv-dtype auto`, and what an export measures of the other types."""

import re

import numpy as np
import pytest
import torch

import kvpass
from kvpass.artifact.manifest import read_manifest
from kvpass.exporter import pipeline
from kvpass.ir.interpret import Variant, attend, logits_of
from support.commands import run_kvpass
from support.families import FAMILIES
from support.matching import KL_BOUNDS, TINY_BOUND, mean_kl
from support.overflows import large_key_bias, large_keys, offset_values
from support.tiny_models import load_reference, logits_in_phases, random_ids, reference_logits

IDS = random_ids(60, seed=3)


def layer_types(artifact):
    return list({each.layer: each.dtype for each in read_manifest(artifact).caches}.values())


def loss_of(artifact, checkpoint):
    with kvpass.load(artifact) as model:
        return mean_kl(logits_in_phases(model, IDS), reference_logits(load_reference(checkpoint), IDS))


@pytest.fixture
def offset(tiny, changed):
    return changed(tiny("qwen2", num_hidden_layers=3), offset_values)


def test_a_model_that_tolerates_f16_keeps_it_as_the_plan_assumes(tiny, tmp_path, capsys):
    status, _, log = run_kvpass(capsys, "export", tiny(), "-o", tmp_path)
    assert status == 0 and "cache type: f16 in all layers; mean KL" in log and "warning" not in log
    with kvpass.load(tmp_path) as model:
        assert model.cache_bytes == list(kvpass.plan(tiny(), kv_dtype="f16").cache_bytes)
    assert "this assumes f16" in run_kvpass(capsys, "plan", tiny())[1]
    assert "assumes" not in run_kvpass(capsys, "plan", tiny(), "--kv-dtype", "f16")[1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"devices": 3, "split": "tokens"}, marks=pytest.mark.full),
        pytest.param({"devices": 2, "kv_repeat": 3}, marks=pytest.mark.full),
        pytest.param({"no_kernels": True}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_only_the_layer_that_needs_it_is_widened(offset, compiled, options):
    artifact = compiled(offset, kv_dtype="auto", **options)
    assert layer_types(artifact) == ["f16", "f32", "f16"]
    assert loss_of(artifact, offset) <= KL_BOUNDS["f16"]
    placement = {key: value for key, value in options.items() if key != "no_kernels"}
    with kvpass.load(artifact) as model:
        assert model.cache_bytes == [each * 4 // 3 for each in kvpass.plan(offset, **placement).cache_bytes]
        assert model.cache_bytes == [each["cache_bytes"] for each in read_manifest(artifact).plan["devices"]]


def test_keys_that_only_just_fit_are_given_room(tiny, changed, tmp_path):
    folder = kvpass.export_model(changed(tiny(), large_keys), tmp_path, compile_to="passes")
    text = (folder / "model.passes.mlir").read_text()
    found = set(re.findall(r'dtype = "(\w+)",[^}]* name = "(cache\.\d)"', text))
    assert found == {("f32", "cache.0"), ("f16", "cache.1")}


def test_int8_holds_its_bound_on_large_key_biases(tiny, changed, compiled):
    checkpoint = changed(tiny("qwen2", head_dim=64, rope_theta=1e6), large_key_bias)
    artifact = compiled(checkpoint, kv_dtype="int8")
    assert layer_types(artifact) == ["f16", "int8"]
    assert loss_of(artifact, checkpoint) <= KL_BOUNDS["int8"]


def test_a_named_type_is_obeyed_and_its_loss_reported_each_time(offset, compiled, capsys):
    artifact = compiled(offset, kv_dtype="f16")
    assert layer_types(artifact) == ["f16"] * 3
    _, _, log = run_kvpass(capsys, "export", offset, "--kv-dtype", "f16", "-o", artifact)
    assert "reusing" in log and "a cache in f16 loses a mean KL of" in log


def test_a_saved_cache_moves_between_narrow_and_widened_exports(offset, compiled, tmp_path):
    narrow, widened = (compiled(offset, kv_dtype=each) for each in ("f16", "auto"))
    found = {}
    for source, target in [(narrow, narrow), (narrow, widened), (widened, narrow)]:
        with kvpass.load(source) as model, model.new_sequence() as sequence:
            sequence.extend(IDS[:-1])
            sequence.save(tmp_path / "saved")
        with kvpass.load(target) as model, model.restore(tmp_path / "saved") as sequence:
            stored = model.cache.store.read(sequence.history.slot, 1, range(len(sequence)))
            found[source, target] = stored["values"].astype(np.float32)
            assert np.isfinite(sequence.extend(IDS[-1:])).all()
    np.testing.assert_array_equal(found[narrow, widened], found[narrow, narrow])
    np.testing.assert_array_equal(found[widened, narrow], found[narrow, narrow])


QUICK = ("gemma2", "bloom", "gpt2", "deepseek_v3", "gpt_oss")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in FAMILIES]
)
def test_the_probe_runs_the_model_that_transformers_runs(tiny, tmp_path, monkeypatch, name):
    checkpoint, found = tiny(FAMILIES[name][0], **FAMILIES[name][1]), []

    def measuring(module, options, ids, read_stored, read):
        variants = [Variant(lambda layer, *inputs: attend(*inputs))] * 2
        found.extend(logits_of(module, IDS, read, variants))
        return choose(module, options, ids, read_stored, read)

    choose = pipeline.choose_precision
    monkeypatch.setattr(pipeline, "choose_precision", measuring)
    kvpass.export_model(checkpoint, tmp_path, compile_to="passes")
    expected = reference_logits(load_reference(checkpoint), IDS)
    np.testing.assert_allclose(torch.stack(found), [expected] * 2, rtol=0, atol=TINY_BOUND)


@pytest.mark.full
def test_the_default_export_of_pythia_is_verified(compiled, capsys):
    artifact = compiled("EleutherAI/pythia-70m", kv_dtype="auto")
    assert set(layer_types(artifact)) == {"f16", "f32"}
    assert run_kvpass(capsys, "verify", artifact)[0] == 0
