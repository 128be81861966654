"""Targets that are only compiled here, and the form that IREE gives a GPU module."""

import json
import logging
import re
from collections import Counter

import pytest
import torch
from iree.compiler import ir

import kvpass
from kvpass.exporter import pipeline
from kvpass.ir.graph import ops_in
from kvpass.ir.pass_manager import mlir_context
from kvpass.ir.symbols import symbol_name
from kvpass.targets.choice import find_target
from kvpass.targets.compile import compile_flags
from support.commands import run_tool
from support.families import FAMILIES

# What the module's executable holds.
MARKS = {
    ("cuda", "sm_80"): b".target sm_80",
    ("cuda", "sm_89"): b".target sm_89",
    ("hip", "gfx942"): b"amd-amdhsa-unknown-gfx942",
    ("hip", "gfx1100"): b"amd-amdhsa-unknown-gfx1100",
    ("metal", "generic"): b"#include <metal_stdlib>",
}
# The quick run has each target that is only compiled. CUDA's modules are run, in test_cuda.py.
QUICK = {("gfx1100", 2), ("generic", 1)}


def assert_compiles(model, folder, target, arch, **options):
    kvpass.export_model(model, folder, target=target, arch=arch, **options)
    assert MARKS[target, arch] in (folder / "model.vmfb").read_bytes()
    assert json.loads((folder / "manifest.json").read_text())["target"]["arch"] == arch


@pytest.mark.parametrize(
    ("target", "arch", "devices"),
    [
        pytest.param(*each, devices, marks=() if (each[1], devices) in QUICK else pytest.mark.full)
        for each in MARKS
        for devices in (1, 2)
    ],
)
def test_tiny_models(tiny, tmp_path, target, arch, devices):
    folder = tiny(num_hidden_layers=1, dtype=torch.float16 if devices == 1 else torch.bfloat16)
    assert_compiles(folder, tmp_path, target, arch, devices=devices)


@pytest.mark.full
@pytest.mark.parametrize(("target", "arch"), [("cuda", "sm_80"), ("hip", "gfx942"), ("metal", "generic")])
def test_experts_and_latent_attention_split_by_tokens(tiny, tmp_path, target, arch):
    model_type, config = FAMILIES["deepseek_v3"]
    assert_compiles(tiny(model_type, **config), tmp_path, target, arch, devices=2, split="tokens")


@pytest.mark.full
@pytest.mark.parametrize(("target", "arch"), MARKS)
def test_smollm2(tmp_path, target, arch):
    assert_compiles("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, target, arch)


@pytest.mark.parametrize(
    ("target", "asked", "built"),
    [
        ("cuda", "sm_90", "sm_89"),
        ("cuda", "sm_90a", "sm_89"),
        ("cuda", "sm_121", "sm_120"),
        ("vulkan", "rdna3", "generic"),
    ],
)
def test_an_architecture_without_a_build_gets_the_nearest_and_a_notice(caplog, target, asked, built):
    assert find_target(target, asked).arch == built
    assert f"for {asked}; building for {built}" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cuda", "arch": "sm_999"}, "must be one of sm_120, sm_70"),
        ({"target": "hip", "arch": "sm_80"}, "must be one of gfx1030"),
        ({"target": "tpu"}, "must be one of cpu, vulkan, cuda, hip, metal"),
        ({"target": "vulkan", "context": 2**20, "max_sequences": 64}, "a GPU kernel reaches under 2"),
    ],
)
def test_refusals(tiny, options, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.export_model(tiny(), **options)


def test_a_cpu_artifact_takes_no_gpu(tiny, compiled):
    with pytest.raises(kvpass.KVPassError, match="--device picks GPUs"):
        kvpass.load(compiled(tiny()), device="vulkan://0")


@pytest.fixture(scope="module", params=["vulkan", pytest.param("cuda", marks=pytest.mark.full)])
def stream_ir(request, tiny, tmp_path_factory):
    """By the number of layers, the text of each function and of the whole module."""

    def stop_at_stream(module, hardware, output, meanwhile):
        meanwhile()
        flags = [*compile_flags(hardware, 1), "--compile-to=stream"]
        assert run_tool("iree-compile", "-", *flags, "-o", output, input=module.get_asm()).returncode == 0

    texts, portable = {}, {"arch": "sm_75"} if request.param == "cuda" else {}
    with pytest.MonkeyPatch.context() as patch, mlir_context():
        patch.setattr(pipeline, "compile_module", stop_at_stream)
        for layers in (2, 3):
            model = tiny(num_hidden_layers=layers, dtype=torch.float16)
            folder = kvpass.export_model(
                model, tmp_path_factory.mktemp("stream"), target=request.param, **portable
            )
            module = ir.Module.parse(text := (folder / "model.vmfb").read_text())
            texts[layers] = {symbol_name(op): str(op) for op in ops_in(module.operation)} | {"": text}
            own = [text for text in texts[layers].values() if "no_pipeline" in text]
            texts[layers]["kernels"] = "".join(text for text in own if text.startswith("stream.executable"))
            texts[layers]["sizes"] = [
                (each / name).stat().st_size
                for each, name in ((folder, "model.irpa"), (model, "model.safetensors"))
            ]
    return texts


def commands(function):
    return Counter(re.findall(r"stream\.cmd\.(dispatch|copy|fill)\b", function))


@pytest.mark.parametrize("function", ["step", "forward_many"])
def test_a_layer_is_six_dispatches_and_no_copy(stream_ir, function):
    assert commands(stream_ir[3][function]) - commands(stream_ir[2][function]) == {"dispatch": 6}


@pytest.mark.parametrize("function", ["step", "forward_many"])
def test_the_host_waits_only_for_the_end_of_a_call_and_reads_nothing(stream_ir, function):
    text = stream_ir[2][function]
    assert text.count("stream.timepoint.await") == 1
    assert text.rindex("stream.cmd.execute") < text.index("stream.timepoint.await")
    assert not re.search(r"stream\.resource\.load|hal\.buffer\.load|stream\.async\.load", text)
    # A cache that IREE had copied would be stored back; only the time of its last write is.
    assert all(name.endswith("__timepoint") for name in re.findall(r"util\.global\.store .*@([\w.]+)", text))


def test_a_decode_step_has_no_dynamic_size(stream_ir):
    assert "hal.buffer_view.dim" not in stream_ir[2]["step"] and "tensor<1x1xi64>" in stream_ir[2]["step"]


def test_weights_stay_16_bit_and_sums_are_f32(stream_ir):
    stored, saved = stream_ir[2]["sizes"]
    kernels = stream_ir[2]["kernels"]
    assert stored < 1.6 * saved  # these small matrices are padded by a third; f32 would be more than twice
    assert "arith.addf" in kernels and not re.search(r"arith\.(add|mul)f .*: b?f16", kernels)
    assert not re.search(
        r"tensor<[^>]*f16>",
        "".join(text for name, text in stream_ir[2].items() if name and "_dispatch_" in name),
    )


def test_attention_loops_to_an_index_that_it_reads(stream_ir):
    kernels = stream_ir[2]["kernels"]
    attend = re.search(r"(?s)func\.func @attend_.*?\n +return\n", kernels)[0]
    assert re.search(r"scf\.for %\w+ = %\w+ to %\d+ step %c128_i32 iter_args", attend)


def test_each_kernel_has_an_executable_of_its_own(stream_ir):
    """IREE would give each entry of one the shared memory of them all."""
    executables = stream_ir[2]["kernels"].split("stream.executable private")[1:]
    assert len(executables) > 8 and {each.count("stream.executable.export") for each in executables} == {1}


def test_no_binding_has_an_offset(stream_ir):
    """Our kernels' memrefs have none, so one that IREE folded in would be lost."""
    assert set(re.findall(r"stream\.binding\.subspan %\w+\[(%\w+)\]", stream_ir[2]["kernels"])) == {"%c0"}


def test_the_log_names_the_kernels(tiny, tmp_path, caplog):
    with caplog.at_level(logging.DEBUG, "kvpass"):
        kvpass.export_model(tiny(num_hidden_layers=1), tmp_path, target="metal", no_kernels=True)
    assert (
        "1 attention blocks and 5 projections use metal kernels" in caplog.text
        and "changes nothing" in caplog.text
    )
