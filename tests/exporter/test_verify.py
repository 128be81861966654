import re
import shutil

import pytest
import safetensors.torch
import torch

from kvpass.exporter import pipeline
from kvpass.frontend.stored_weights import StoredWeights
from support.commands import run_kvpass


def largest_errors(report):
    return {
        phase: float(error) for phase, error in re.findall(r"(?m)^([a-z ]+?) +(\d\S+) +\S+ +\d+/\d+$", report)
    }


def test_a_right_artifact(tiny, compiled, capsys):
    status, out, _ = run_kvpass(capsys, "verify", compiled(tiny()))
    assert status == 0
    assert list(largest_errors(out)) == ["prefill", "chunked prefill", "decode"]
    assert max(largest_errors(out).values()) < 1e-4
    assert "96/96" in out and "32/32" in out


@pytest.mark.parametrize("kv_dtype", ["f32", "f16"])
def test_swapped_kv_heads_fail_on_the_logits(tiny, tmp_path, capsys, monkeypatch, kv_dtype):
    """The exporter itself swaps them, so every size, hash and file is as it should be."""

    class Swapping(StoredWeights):
        def read(self, key):
            is_swapped = re.fullmatch(r"model\.layers\.1\.self_attn\.[kv]_proj\.weight", key)
            return super().read(key).roll(8, 0) if is_swapped else super().read(key)

    monkeypatch.setattr(pipeline, "StoredWeights", Swapping)
    assert run_kvpass(capsys, "export", tiny(), "-o", tmp_path / "out", "--kv-dtype", kv_dtype)[0] == 0
    status, out, err = run_kvpass(capsys, "verify", tmp_path / "out")
    assert (status, err) == (1, "")
    assert min(largest_errors(out).values()) > 0.1
    assert "MISMATCH" in out
    assert ("does not explain the mismatch" in out) == (kv_dtype == "f16")


def test_a_model_that_does_not_bear_a_16_bit_cache(tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "checkpoint")
    tensors = {
        key: each.clone() for key, each in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    # Values far from 0, which the next projection brings back: only their rounding is left.
    tensors["model.layers.0.self_attn.v_proj.bias"] += 3000
    output = tensors["model.layers.0.self_attn.o_proj.weight"]
    output -= output.mean(1, keepdim=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    run_kvpass(capsys, "export", folder, "-o", tmp_path / "out")
    status, out, _ = run_kvpass(capsys, "verify", tmp_path / "out")
    assert status == 1
    assert "export it with --kv-dtype f32" in out


def test_narrowed_weights_are_held_against_the_same_rounding(tiny, compiled, capsys):
    narrow = compiled(tiny(), weights="bf16")
    assert (narrow / "model.irpa").stat().st_size < 0.6 * (compiled(tiny()) / "model.irpa").stat().st_size
    status, out, _ = run_kvpass(capsys, "verify", narrow)
    assert status == 0 and max(largest_errors(out).values()) < 1e-4


def test_another_checkpoint_can_be_named(tiny, compiled, capsys):
    status, _, err = run_kvpass(capsys, "verify", compiled(tiny()), "--model", tiny(dtype=torch.bfloat16))
    assert status == 1
    assert "not those that were exported" in err


def test_a_folder_that_is_no_artifact(tiny, capsys):
    status, _, err = run_kvpass(capsys, "verify", tiny())
    assert status == 2 and "not a kvpass artifact" in err
