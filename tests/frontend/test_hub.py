"""Hub ids, with the real client and a mock of the hub."""

import json
import os
import threading

import pytest
from huggingface_hub import constants

import kvpass
from kvpass.frontend.checkpoint import find_checkpoint
from support.commands import run_kvpass
from support.mock_hub import TOKEN, MockHub, commit_of


def model_files(kv_heads, **others):
    config = {"model_type": "llama", "hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 1}
    return {"config.json": json.dumps(config | {"num_key_value_heads": kv_heads}).encode(), **others}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    server.revisions = {
        "main": model_files(2) | {"model.safetensors": b"new", "pytorch_model.bin": b"", "code.py": b""},
        "v1": model_files(3) | {"pytorch_model.bin": b"old"},
    }
    # The client has read its environment by now.
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def exported(monkeypatch):
    """The checkpoints and folders that reach the pipeline, which is not run."""
    calls = []
    monkeypatch.setattr(
        "kvpass.exporter.pipeline.run_pipeline", lambda *given: calls.append((given[0], given[4]))
    )
    return calls


def test_one_form_of_the_weights_is_fetched_and_code_only_with_trust(hub):
    assert {path.name for path in find_checkpoint("someone/open").folder.iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    assert (find_checkpoint("someone/open", trust_remote_code=True).folder / "code.py").exists()


def test_shards_of_any_name_are_fetched(hub):
    index = json.dumps({"weight_map": {"a": "part[1].safetensors"}}).encode()
    hub.revisions["main"] = model_files(2) | {
        "model.safetensors.index.json": index,
        "part[1].safetensors": b"a",
    }
    assert [path.read_bytes() for path in find_checkpoint("someone/open").weight_files] == [b"a"]


def test_a_revision_chooses_the_files_and_the_artifact(hub, exported, capsys):
    for revision in (None, "v1", commit_of("v1")):
        kvpass.export_model("someone/open", revision=revision)
    run_kvpass(capsys, "generate", "someone/open", "--revision", "v1", "--prompt", "a")
    assert [each.revision for each, _ in exported] == [commit_of("main"), *[commit_of("v1")] * 3]
    assert len({folder for _, folder in exported}) == 2
    assert (
        json.loads(run_kvpass(capsys, "plan", "someone/open", "--revision", "v1", "--json")[1])["kv_heads"]
        == 3
    )


@pytest.mark.parametrize(
    "command", [["plan"], ["export"], ["generate", "--prompt", "a"]], ids=lambda each: each[0]
)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["someone/open", "--revision", "v9"], "has no branch, tag or commit 'v9'"),
        (["someone/open", "--revision", "../../x"], "--revision must be"),
        ([".", "--revision", "v1"], "--revision is for a hub id"),
        (["someone/private"], "a private one needs HF_TOKEN"),
        (["someone/gated"], "accept its terms"),
    ],
)
def test_refusals(hub, capsys, command, arguments, message):
    status, out, err = run_kvpass(capsys, *command, *arguments)
    assert (status, out) == (2, "") and message in err.splitlines()[-1]


@pytest.mark.parametrize("model", ["someone/private", "someone/gated"])
def test_the_users_token_opens_a_model(hub, monkeypatch, model):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert find_checkpoint(model).weight_files[0].read_bytes() == b"new"


def test_offline_mode_uses_what_was_downloaded_and_asks_nothing(hub, monkeypatch):
    online = [find_checkpoint("someone/open", revision) for revision in (None, "v1")]
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [find_checkpoint("someone/open", revision) for revision in (None, "v1")] == online
    assert kvpass.plan("someone/open").as_dict()["kv_heads"] == 2
    for call in (kvpass.plan, kvpass.export_model):
        with pytest.raises(kvpass.KVPassError, match="unset HF_HUB_OFFLINE"):
            call("someone/gated")
    assert not hub.requests


def test_weights_that_were_edited_in_the_hubs_cache_are_another_checkpoint(hub):
    checkpoint = find_checkpoint("someone/open")
    before, (link,) = checkpoint.identity(), checkpoint.weight_files
    link.write_bytes(b"wen")
    os.utime(link, ns=(0, link.lstat().st_mtime_ns + 1))  # the clock may not have moved
    assert find_checkpoint("someone/open").identity() != before
