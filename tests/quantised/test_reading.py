"""Files that other libraries packed, and ones that are damaged or of another scheme."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import kvpass
from kvpass.quantisation.config import read_quantisation
from kvpass.quantisation.reading import read_state
from kvpass.quantisation.tensor import plain
from support.json_values import JSON_VALUES, places_in, with_value
from support.quantised import CHECKPOINTS, PACKED, names_in, state_of
from support.tiny_models import ABSENT, edit_config

DOWN = "model.layers.0.mlp.down_proj"
EXPERTS_DOWN = "model.layers.0.mlp.experts.down_proj"
FUZZING = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def config_of(name):
    return json.loads((CHECKPOINTS / name / "config.json").read_text())


def compressed(saved_as="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": saved_as, "config_groups": groups}


@pytest.mark.parametrize("name", PACKED)
def test_every_weight_is_bit_for_bit_what_its_library_unpacks(unpacked, name):
    assert (unpacked(name) / "model.safetensors").stat().st_size  # making it compares the digests


@pytest.mark.parametrize(
    ("packing", "name"),
    [("auto_round", "gptq4-v2"), ("auto_round:auto_gptq", "gptq4-symmetric"), ("auto_round:auto_awq", "awq")],
)
def test_auto_round_names_the_same_packings(packing, name):
    values = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32}
    expected = read_quantisation(config_of(name)).packing
    assert read_quantisation({"quantization_config": values}).packing == expected


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "AWQ in gemv"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ with 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ in marlin"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "gptq with a rotation"),
        (compressed(num_bits=3), "int3"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "saved as floats"),
        (compressed(type="float", symmetric=False), "asymmetric float8"),
        (compressed(strategy="attn_head"), "a scale for each attn_head"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, values, name):
    folder = shutil.copytree(CHECKPOINTS / "awq", tmp_path / "model")
    edit_config(folder, quantization_config=values)
    with pytest.raises(kvpass.KVPassError, match=f"{name}.* is not supported"):
        kvpass.export_model(folder)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "qzeros", None, "lacks its qzeros"),
        ("awq", "scales", lambda each: each * torch.inf, "not a finite number"),
        ("awq", "qweight", lambda each: each[:, 1:], "shapes .* disagree"),
        ("awq", "qweight", lambda each: each.view(torch.float32), "not packed in int32"),
        ("gptq4-ordered", "g_idx", lambda each: each + 1, "g_idx is wrong"),
        ("gptq4-ordered", "g_idx", None, "lacks its g_idx"),
        ("fp8-by-block", "weight_scale", None, "0 tensors of scales"),
        ("fp8-by-block", "weight_scale", lambda each: each[:, 1:], r"scales are \[1, 2\]"),
        ("fp8-by-tensor", "weight", lambda each: each.to(torch.float8_e5m2), "e5m2, which is not supported"),
        ("ct-int4", "weight_shape", None, "lacks its weight_shape"),
        ("ct-int4", "weight_packed", lambda each: each.repeat(1, 2), "no config group has codes of its type"),
        ("ct-int4", "weight_packed", None, "it has scales, but no codes"),
        ("ct-int4", "weight_scale", lambda each: each[:, 1:], r"scales are \[64, 4\]"),
        ("ct-int4-ordered", "weight_g_idx", None, "lacks its g_idx"),
        ("ct-int4-ordered", "weight_zero_point", None, "lacks its weight_zero_point"),
        ("ct-int4-ordered", "weight_zero_point", lambda each: each[1:], "weight_zero_point is wrong"),
        ("ct-mixed", "weight_zero_point", None, "lacks its weight_zero_point"),
        ("ct-mixed", "weight", lambda each: each * 2, "does not fit 4 bits"),
        ("ct-nvfp4", "weight_global_scale", None, "lacks its weight_global_scale"),
        ("ct-mxfp4", "weight_scale", lambda each: each | 255, "not a finite number"),
        ("mxfp4-gpt-oss", "scales", None, "lacks its scales"),
        ("mxfp4-gpt-oss", "blocks", lambda each: each[:, :, 1:], "shapes .* disagree"),
    ],
)
def test_damaged_weights_are_refused(tmp_path, name, part, change, message):
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / "model")
    tensors = load_file(CHECKPOINTS / name / "model.safetensors")
    old = tensors.pop(key := f"{EXPERTS_DOWN}_{part}" if name == "mxfp4-gpt-oss" else f"{DOWN}.{part}")
    save_file(
        tensors | ({key: change(old).contiguous().clone()} if change else {}), folder / "model.safetensors"
    )
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.export_model(folder)


@pytest.mark.parametrize("name", ["awq", "fp8-by-channel", "ct-int4", "ct-w8a8", "mxfp4-gpt-oss"])
def test_a_config_that_does_not_say_so_is_refused(tmp_path, name):
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / "model")
    edit_config(folder, quantization_config=ABSENT)
    with pytest.raises(kvpass.KVPassError, match=r"lacks|quantising"):
        kvpass.export_model(folder)


def test_the_two_conventions_for_zeros_differ_by_one(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "gptq4-symmetric", tmp_path / "model")
    edit_config(folder, quantization_config=config_of("gptq4-v2")["quantization_config"])
    first, second = (state_of(each)[f"{DOWN}.weight"] for each in (CHECKPOINTS / "gptq4-symmetric", folder))
    torch.testing.assert_close(plain(second) - plain(first), first.plane("scales").float())


@FUZZING
@given(
    st.data(),
    st.sampled_from(["awq", "gptq8-v2", "fp8-by-block", "fp8-deepseek", "ct-mixed", "mxfp4-gpt-oss"]),
    JSON_VALUES,
)
def test_any_config_is_read_or_refused(data, name, value):
    config = {"quantization_config": config_of(name)["quantization_config"]}
    with_value(config, data.draw(st.sampled_from(places_in(config))), value)
    try:
        found = read_quantisation(config)
    except kvpass.KVPassError as error:
        assert "\n" not in str(error) and len(str(error)) < 400
    else:
        assert found is None or all(4 < each.bits_per_weight <= 48 for each in found.schemes)
        assert found is None or found.scheme_for(DOWN, ["Linear"]) in (None, *found.schemes)


SHAPES = st.lists(st.sampled_from([0, 1, 2, 5, 8, 20, 64, 160]), max_size=3)
TYPES = st.sampled_from(
    [torch.int32, torch.int64, torch.uint8, torch.int8, torch.float16, torch.float8_e4m3fn, torch.bool]
)


@FUZZING
@given(
    st.data(),
    st.sampled_from(
        [
            "awq",
            "gptq4-ordered",
            "gptq8-v2",
            "fp8-by-block",
            "ct-int4-ordered",
            "ct-mixed",
            "ct-mxfp4",
            "ct-nvfp4",
            "mxfp4-gpt-oss",
        ]
    ),
)
def test_any_tensor_is_read_or_refused(tmp_path_factory, data, name):
    tensors = load_file(CHECKPOINTS / name / "model.safetensors")
    tensors = {key: each for key, each in tensors.items() if key.startswith((DOWN, EXPERTS_DOWN))}
    key = data.draw(st.sampled_from(sorted(tensors)))
    shape, dtype = (
        data.draw(st.just(tensors[key].shape) | SHAPES),
        data.draw(st.just(tensors[key].dtype) | TYPES),
    )
    tensors[key] = torch.full(shape, data.draw(st.sampled_from([0, 1, -1, 4, 400]))).to(dtype)
    save_file(tensors, path := tmp_path_factory.mktemp("fuzzed") / "model.safetensors")
    try:
        state = read_state([path], read_quantisation(config_of(name)), names_in(CHECKPOINTS / name))
    except kvpass.KVPassError as error:
        assert "\n" not in str(error)
    else:
        weight = state[EXPERTS_DOWN if name == "mxfp4-gpt-oss" else f"{DOWN}.weight"]
        assert plain(weight).shape == weight.shape and plain(weight).float().isfinite().all()
