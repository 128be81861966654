"""`--activations`: what an export lets the kernels round their inputs to."""

from dataclasses import replace

import pytest
import torch

import kvpass
from kvpass.artifact.integrity import export_command
from kvpass.artifact.manifest import read_manifest
from kvpass.bench.comparison import kl_bound
from kvpass.exporter import pipeline
from kvpass.exporter.projections import Weights
from kvpass.exporter.rounding import round_input
from kvpass.ir.parameters import parameter_keys
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.cpu.target import CpuTarget
from kvpass.targets.kernels.abi import Dot
from kvpass.targets.kernels.packing import WeightPacker
from support.commands import run_kvpass
from support.overflows import offset_values, unused_outlier
from support.quantised import CHECKPOINTS

MIXED = Arithmetic("int16", "int16", "int16", "int8")
X86 = Arithmetic("int16", "int16", "int8", "int8")
ARM = Arithmetic("f32", "f32", "int8", "int8")
WIDTHS = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}  # whole groups


class _StopError(Exception):
    pass


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """choose(checkpoint, fastest, **options) is what an export decides for a target with that arithmetic."""
    choose_precision = pipeline.choose_precision

    def stop(*arguments):
        raise _StopError(choose_precision(*arguments))

    def run(checkpoint, fastest, **options):
        monkeypatch.setattr(CpuTarget, "fastest_arithmetic", fastest)
        monkeypatch.setattr(pipeline, "choose_precision", stop)
        with pytest.raises(_StopError) as stopped:
            kvpass.export_model(checkpoint, tmp_path / "stopped", **options)
        return stopped.value.args[0]

    return run


@pytest.mark.parametrize(
    ("fastest", "options", "expected", "bulk"),
    [
        (X86, {}, Arithmetic("int16", "int16"), "int16"),
        (X86, {"kv_dtype": "f32"}, Arithmetic(), "f32"),
        (X86, {"weights": "int8"}, Arithmetic("f32", "int16", "int8"), "int8"),
        (X86, {"weights": "int8", "activations": "int16"}, Arithmetic("f32", "int16", "int16"), "int16"),
        (X86, {"weights": "int4", "activations": "f32"}, Arithmetic(), "f32"),
        (X86, {"weights": "int4", "no_kernels": True}, Arithmetic(), "f32"),
        (MIXED, {"weights": "int8", "activations": "int8"}, Arithmetic("f32", "int16", "int16"), "int16"),
        (MIXED, {"weights": "int4", "kv_dtype": "f32"}, Arithmetic(int8="int16", int4="int8"), "int8"),
        (ARM, {"weights": "int4"}, Arithmetic(int4="int8"), "int8"),
    ],
    ids=str,
)
def test_the_fastest_that_the_options_allow(choose, tiny, fastest, options, expected, bulk):
    chosen = choose(tiny(**WIDTHS), fastest, **options)
    assert (chosen.arithmetic, chosen.activations, chosen.warnings) == (expected, bulk, ())


def test_fp8_weights_meet_f32(choose):
    assert choose(CHECKPOINTS / "fp8-by-block", X86).activations == "f32"


def test_groups_that_are_no_multiple_of_32_meet_int16(choose, tiny):
    chosen = choose(tiny(hidden_size=48, intermediate_size=48), X86, weights="int8")
    assert chosen.arithmetic.int8 == chosen.activations == "int16"


def test_a_model_that_does_not_tolerate_int16_gets_f32_and_keeps_its_cache(choose, tiny, changed):
    chosen = choose(changed(tiny(**WIDTHS), unused_outlier), X86)
    assert (chosen.arithmetic.floats, chosen.activations, chosen.warnings) == ("f32", "f32", ())
    assert set(chosen.layer_dtypes) == {"f16"}


def test_a_loss_of_attention_alone_leaves_the_projections_fast(choose, tiny, changed):
    chosen = choose(changed(tiny("qwen2", num_hidden_layers=3), offset_values), X86)
    assert chosen.arithmetic.attention == "f32"
    assert chosen.layer_dtypes == ("f16", "f32", "f16")


@pytest.mark.parametrize(("asked", "found"), [("auto", "f32"), ("int16", "int16"), ("int8", "int8")])
def test_a_named_type_is_obeyed_and_its_loss_reported(choose, tiny, changed, asked, found):
    chosen = choose(changed(tiny(**WIDTHS), unused_outlier), X86, weights="int8", activations=asked)
    assert chosen.activations == found
    assert [f"in {asked} lose" in each for each in chosen.warnings] == [True] * (asked != "auto")


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (
            "qwen3_moe",
            {"head_dim": 32, "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 70},
        ),
        ("gpt_oss", {"head_dim": 64, "sliding_window": 40, "num_local_experts": 5, "num_experts_per_tok": 2}),
    ],
)
def test_rare_changes_of_experts_are_foreseen(choose, tiny, family, config):
    """In f16 and int16, under 1% of tokens change their experts, which takes the mean KL over its bound."""
    sizes = {"hidden_size": 328, "intermediate_size": 270, "max_position_embeddings": 1024}
    chosen = choose(tiny(family, dtype=torch.bfloat16, **sizes, **config), X86)
    assert "f32" in chosen.layer_dtypes


def test_the_output_head_never_meets_int8(tiny, tmp_path, monkeypatch):
    pack, found = WeightPacker.pack, {}

    def recording(packer, builder, parts):
        weight, described = pack(packer, builder, parts)
        found.update(dict.fromkeys(parameter_keys(parts), described["dot"]))
        return weight, described

    def stop(*arguments, **keywords):
        raise _StopError

    monkeypatch.setattr(CpuTarget, "fastest_arithmetic", X86)
    monkeypatch.setattr(WeightPacker, "pack", recording)
    monkeypatch.setattr(pipeline, "compile_module", stop)
    with pytest.raises(_StopError):
        kvpass.export_model(tiny(**WIDTHS), tmp_path, weights="int8", devices=2)
    assert found.pop("lm_head.weight") == Dot.I16
    assert set(found.values()) in ({Dot.I8}, {Dot.I8_SCALED})


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_probe_s_inputs_carry_at_least_the_error_of_inputs_and_weights_in_int16(stored):
    generator = torch.Generator().manual_seed(0)
    rows, weight = (torch.randn(256, 576, generator=generator) for _ in range(2))
    weight = (weight * torch.rand(256, 1, generator=generator).exp2()).to(stored).float()
    inputs, columns = rows.view(256, 3, 192), weight.view(256, 3, 192)
    unit = torch.maximum(inputs.abs().amax(2, True) / 32767, inputs.norm(dim=2, keepdim=True) / 65000)
    weight_unit = (columns.norm(dim=2, keepdim=True) / 32700).log2().ceil().exp2()
    product = ((inputs / unit).round() * unit).flatten(1) @ (
        (columns / weight_unit).round() * weight_unit
    ).flatten(1).T
    error = (product - rows @ weight.T).norm()
    simulated = ((round_input(rows, Weights("f32"), "int16") - rows) @ weight.T).norm()
    assert 0.95 * error < simulated < (1.1 if stored == torch.float32 else 3) * error


@pytest.mark.parametrize("stored", ["bf16", "f32"])
def test_the_probe_s_inputs_carry_the_error_of_inputs_and_weights_in_bf16(stored):
    rows, weight = torch.randn(2, 256, 576, generator=torch.Generator().manual_seed(0))
    weight = weight.bfloat16().float() if stored == "bf16" else weight
    error = (rows.bfloat16().float() @ weight.bfloat16().float().T - rows @ weight.T).norm()
    simulated = ((round_input(rows, Weights(stored), "bf16") - rows) @ weight.T).norm()
    assert float(simulated) == pytest.approx(float(error), rel=0.05)


def test_the_manifest_and_verify_follow(tiny, compiled, capsys):
    artifact = compiled(tiny(**WIDTHS), weights="int4", kv_dtype="auto")
    manifest = read_manifest(artifact)
    assert manifest.options["activations"] == manifest.arithmetic["int4"]
    assert "--activations=auto" in export_command(artifact, manifest)
    status, out, _ = run_kvpass(capsys, "verify", artifact)
    assert status == 0 and f"mean KL at most {kl_bound(manifest):.0e}" in out

    def changed(kv_dtype, bulk, **arithmetic):
        options = manifest.options | {"kv_dtype": kv_dtype, "activations": bulk, "weights": "checkpoint"}
        return replace(manifest, options=options, arithmetic=arithmetic, asked_activations="")

    assert kl_bound(changed("f32", "f32")) is None
    assert kl_bound(changed("f32", "int16")) == 1e-5
    assert kl_bound(changed("auto", "int16", floats="int16")) == 1e-4
    assert kl_bound(changed("int8", "int16", int4="int8")) == 5e-3
    assert "--activations" not in export_command(artifact, changed("auto", "f32"))


def test_another_type_is_refused(tiny):
    with pytest.raises(kvpass.KVPassError, match="--activations must be one of auto, int8, int16, f32"):
        kvpass.export_model(tiny(), activations="bf16")
