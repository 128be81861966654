"""AutoAWQ's `act.scales`, which the activation's result is divided by."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import kvpass
from support.commands import run_kvpass
from support.matching import TINY_BOUND
from support.quantised import CHECKPOINTS
from support.tiny_models import load_reference, logits_in_phases, reference_logits

KEY = "model.layers.0.mlp.act_fn.scales"


def with_scales(folder, scales):
    shutil.copytree(CHECKPOINTS / "awq", folder)
    save_file(
        load_file(folder / "model.safetensors") | {KEY: scales},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


@pytest.mark.parametrize("devices", [2, pytest.param(1, marks=pytest.mark.full)])
def test_it_matches(unpacked, tmp_path, capsys, devices):
    reference, ids = load_reference(unpacked("awq")), list(range(42))
    down = reference.model.layers[0].mlp.down_proj.weight
    scales = (0.5 + torch.rand(down.shape[1], generator=torch.Generator().manual_seed(0))).half()
    down.data /= scales
    options = {"kv_dtype": "f32", "activations": "f32", "devices": devices}
    with kvpass.load(
        artifact := kvpass.export_model(with_scales(tmp_path / "awq", scales), **options)
    ) as model:
        np.testing.assert_allclose(
            logits_in_phases(model, ids), reference_logits(reference, ids), rtol=0, atol=TINY_BOUND
        )
    assert run_kvpass(capsys, "verify", artifact)[0] == 0


def test_a_scale_of_zero_is_refused(tmp_path):
    with pytest.raises(kvpass.KVPassError, match="a scale is 0"):
        kvpass.export_model(with_scales(tmp_path / "awq", torch.zeros(4)))
