"""Quantised weights and the int8 cache on Vulkan, and compiled for the other GPUs."""

import pytest

import kvpass
from support.matching import assert_matches
from support.quantised import CHECKPOINTS, dequantised

full = pytest.mark.full


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gptq4-ordered", {}),
        pytest.param("awq", {"devices": 2}, marks=full),
        pytest.param("awq", {"kv_dtype": "int8"}, marks=full),
        pytest.param("gptq8-v2", {"kv_repeat": 3}, marks=full),
        pytest.param("gptq4-mixtral", {}, marks=full),
        pytest.param("fp8-by-block", {}, marks=full),
        pytest.param("ct-mixed", {}, marks=full),
        pytest.param("ct-nvfp4", {}, marks=full),
        pytest.param("mxfp4-gpt-oss", {"devices": 2}, marks=full),
    ],
    ids=str,
)
def test_matches(on_vulkan, tmp_path, name, options):
    assert_matches(on_vulkan, CHECKPOINTS / name, dequantised(name, tmp_path), **options)


@full
@pytest.mark.parametrize("target", ["cuda", "hip", "metal"])
def test_compiles(tmp_path, target):
    kvpass.export_model(
        CHECKPOINTS / "gptq4-ordered", tmp_path, target=target, weights="int8", kv_dtype="int8"
    )
    assert b"linear_" in (tmp_path / "model.vmfb").read_bytes()
