"""The text model of a vision-language checkpoint whose images kvpass does not take."""

import pytest

from support.commands import run_kvpass
from support.shrinking import tiny_config
from support.sweep import build
from support.tiny_models import randomise


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "blip-2", "fast_vlm"])
def test_it_exports_and_verifies(model_type, tmp_path, capsys):
    """With multimodal RoPE; in a wrapper that insists on an image; beside a tower that needs timm."""
    randomise(model := build(tiny_config(model_type)), 0)
    model.save_pretrained(tmp_path / "model")
    assert (
        run_kvpass(capsys, "export", tmp_path / "model", "-o", tmp_path / "out", "--kv-dtype", "f32")[0] == 0
    )
    assert run_kvpass(capsys, "verify", tmp_path / "out")[0] == 0
