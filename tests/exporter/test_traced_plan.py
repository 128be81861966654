"""Where a config's reading and the trace disagree."""

from dataclasses import replace

import pytest
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.lfm2 import modeling_lfm2 as code

import kvpass
from kvpass.exporter import pipeline
from support.families import FAMILIES
from support.matching import TINY_BOUND
from support.tiny_models import load_reference, logits_in_phases, random_ids, reference_logits


def lfm2(tiny):
    return tiny("lfm2", **FAMILIES["lfm2"][1])


def misreading(monkeypatch, change):
    make_plan = pipeline.make_plan
    monkeypatch.setattr(pipeline, "make_plan", lambda *arguments: change(make_plan(*arguments)))


def test_the_trace_decides_and_the_export_reports(tiny, monkeypatch):
    def misread(plan):
        layers = [replace(each, kv_heads=6, window=5) for each in plan.cached_layers]
        return replace(plan.with_layers(layers), state_bytes=())

    misreading(monkeypatch, misread)
    folder, ids = lfm2(tiny), random_ids(42)
    with kvpass.load(kvpass.export_model(folder, kv_dtype="f32")) as model:
        assert (
            abs(logits_in_phases(model, ids) - reference_logits(load_reference(folder), ids)).max()
            < TINY_BOUND
        )
        assert model.cache_bytes == [model.manifest.plan["devices"][0]["cache_bytes"]]
        layers, state = model.manifest.warnings
    assert "layer 1 has KV heads 6 and window 5, but the trace has KV heads 2 and window none" in layers
    assert "takes 0 bytes, but the trace has 384" in state


def test_a_wrong_count_of_layers_is_reported(tiny, monkeypatch, caplog, tmp_path):
    misreading(monkeypatch, lambda plan: plan.with_layers(plan.cached_layers * 3))
    kvpass.export_model(lfm2(tiny), tmp_path, compile_to="passes")
    assert "KV cache number 3, but the trace has 1" in caplog.text


def test_a_marked_function_that_computes_something_else_is_refused(tiny, monkeypatch, tmp_path):
    usual = code.causal_conv1d_fn

    @use_kernel_func_from_hub_with_fallback("causal_conv1d_fn", "no_such_package")
    def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, **_):
        return usual(hidden_states, weight.flip(1), bias, activation)

    monkeypatch.setattr(code, "causal_conv1d_fn", causal_conv1d_fn)
    with pytest.raises(kvpass.KVPassError, match="causal_conv1d_fn computes something that kvpass lacks"):
        kvpass.export_model(lfm2(tiny), tmp_path, compile_to="torch")
    assert code.causal_conv1d_fn is causal_conv1d_fn
