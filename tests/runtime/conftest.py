import json
import shutil

import pytest

from kvpass.runtime.device.engine import Engine
from support.families import FAMILIES


@pytest.fixture(scope="session")
def mixed(tiny):
    """A sliding layer and a full one."""
    layers = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
    return tiny("qwen2", sliding_window=8, **layers)


@pytest.fixture(scope="session")
def hybrid(tiny):
    """A layer of the gated delta rule, and one of attention."""
    return tiny("qwen3_5_text", **FAMILIES["qwen3_5"][1]["text_config"], max_position_embeddings=4096)


@pytest.fixture(scope="session")
def in_chunks(tiny):
    """A chunked layer and a full one."""
    return tiny(
        "llama4_text",
        **FAMILIES["llama4"][1] | {"attention_chunk_size": 100, "max_position_embeddings": 4096},
    )


@pytest.fixture(scope="session")
def sharing(tiny):
    """A sliding layer and a full one, and one that reads each."""
    return tiny("gemma4_text", **FAMILIES["gemma4"][1], max_position_embeddings=4096)


@pytest.fixture(scope="session")
def long_mixed(tiny):
    """As `mixed`, with room for many pages."""
    layers = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
    return tiny("qwen2", sliding_window=8, max_position_embeddings=131072, **layers)


@pytest.fixture
def ending_at(tmp_path):
    """ending_at(artifact, token) is a copy whose end token is that one."""

    def make(artifact, token):
        folder = shutil.copytree(artifact, tmp_path / f"ending-at-{token}", dirs_exist_ok=True)
        manifest = json.loads((folder / "manifest.json").read_text())
        manifest["text"]["end_tokens"] = [token]
        (folder / "manifest.json").write_text(json.dumps(manifest))
        return folder

    return make


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Tiny drafts are as large as their targets, so they would be given up at once."""
    monkeypatch.setattr("kvpass.runtime.drafting.relative_cost", lambda draft, target: 0.02)


@pytest.fixture
def calls(monkeypatch):
    """For each call of any module, the slot of each of its tokens."""
    recorded, run = [], Engine._run

    def recording(engine, inputs):
        recorded.append(list(inputs.slots))
        return run(engine, inputs)

    monkeypatch.setattr(Engine, "_run", recording)
    return recorded
