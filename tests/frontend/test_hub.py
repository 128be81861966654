"""Hub ids, with the real client and a mock of the hub."""

import json
import os
import shutil
import threading
from contextlib import nullcontext

import pytest
from huggingface_hub import constants

import kvpass
from kvpass.frontend.find_checkpoint import find_checkpoint
from support.commands import run_kvpass
from support.mock_hub import TOKEN, MockHub, commit_of
from support.tiny_models import edit_config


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


def test_weights_behind_the_caches_second_link_are_not_read(hub, tmp_path, monkeypatch):
    checkpoint = find_checkpoint("someone/open")
    before, blob = checkpoint.identity(), checkpoint.weight_files[0].resolve()
    (store := tmp_path / "hub" / "blobs" / "ab").mkdir(parents=True)
    blob.symlink_to(blob.rename(store / ("ab" * 32)))
    monkeypatch.setattr("hashlib.file_digest", lambda file, _: pytest.fail(f"{file.name} is read"))
    assert find_checkpoint("someone/open").identity() == before


@pytest.mark.parametrize(
    ("name", "is_needed"), [("trainer_state.json", False), ("generation_config.json", True)]
)
def test_offline_a_cache_may_lack_only_what_no_model_reads(hub, monkeypatch, name, is_needed):
    hub.revisions["main"][name] = b"{}"
    (find_checkpoint("someone/open").folder / name).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with (
        pytest.raises(kvpass.KVPassError, match=f"partly downloaded.*{name}") if is_needed else nullcontext()
    ):
        assert find_checkpoint("someone/open").weight_files[0].read_bytes() == b"new"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes quantisation"),
        ({"model_type": "homemade"}, "no model of type 'homemade'"),
        ({"model_type": "falcon", "alibi": True}, "not in proportion to the distance"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_a_config_rules_out_is_refused_before_the_weights(hub, capsys, config, message):
    files = hub.revisions["main"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | config).encode()
    status, _, err = run_kvpass(capsys, "export", "someone/open")
    assert status == 2 and message in err
    assert not [path for path in hub.requests if path.endswith((".safetensors", ".bin"))]
    status, out, _ = run_kvpass(capsys, "plan", "someone/open")
    assert status == 0 and message in out.partition("An export is refused: ")[2]


@pytest.mark.parametrize("others", [{}, model_files(2)], ids=["alone", "with a config"])
def test_a_repository_of_gguf_files(hub, others):
    hub.revisions["main"] = others | {"model-Q8_0.gguf": b"GGUF", "README.md": b""}
    for call in [kvpass.export_model, *[kvpass.plan] * (not others)]:
        with pytest.raises(kvpass.KVPassError, match="is in GGUF"):
            call("someone/open")
    if others:
        assert "is in GGUF" in kvpass.plan("someone/open").as_dict()["export_refusal"]
        hub.revisions["main"]["model.safetensors"] = b""
        assert kvpass.plan("someone/open").as_dict()["export_refusal"] is None
    assert not [path for path in hub.requests if path.endswith(".gguf")]


def test_what_only_a_trace_shows_is_refused_before_the_weights(hub):
    files, config = hub.revisions["main"], {"model_type": "mpt", "max_seq_len": 96, "vocab_size": 50}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | config).encode()
    with pytest.raises(kvpass.KVPassError, match="another path for 97 tokens"):
        kvpass.export_model("someone/open", context=97)
    assert not [path for path in hub.requests if path.endswith((".safetensors", ".bin"))]


def test_an_adapter_on_the_hub_brings_its_base_model(hub):
    config = {"peft_type": "LORA", "base_model_name_or_path": "someone/open", "revision": "v1"}
    hub.revisions["main"] = {
        "adapter_config.json": json.dumps(config).encode(),
        "adapter_model.safetensors": b"tuned",
    }
    checkpoint = find_checkpoint("someone/open")
    assert [each.weight_files[0].read_bytes() for each in (checkpoint, checkpoint.adapter)] == [
        b"old",
        b"tuned",
    ]
    assert kvpass.plan("someone/open").as_dict()["kv_heads"] == 3


def test_the_hash_covers_code_in_another_repository(hub, tiny, tmp_path, exported):
    folder = shutil.copytree(tiny(), tmp_path / "checkpoint")
    edit_config(folder, auto_map={"AutoModelForCausalLM": "someone/open--code.Model"})
    for code in (b"one", b"one", b"two"):
        hub.revisions = {code.decode(): {"code.py": code}}
        hub.main = code.decode()
        kvpass.export_model(folder, trust_remote_code=True)
    first, again, second = (folder for _, folder in exported)
    assert first == again != second
