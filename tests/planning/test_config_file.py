import json

import huggingface_hub
import pytest
import transformers

import kvpass
from kvpass import KVPassError
from kvpass.planning.config_file import read_config
from kvpass.planning.limits import MAX_CONFIG_BYTES
from planning.configs import LLAMA, plan_of, save

TEXT = json.dumps(LLAMA, indent=2)


@pytest.mark.parametrize(
    "data",
    [
        *[TEXT.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")],
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(dict(reversed(LLAMA.items()))).encode(),
        json.dumps({k: float(v) if isinstance(v, int) else v for k, v in LLAMA.items()}).encode(),
    ],
    ids=["bom", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "crlf", "reordered", "floats"],
)
def test_the_way_it_was_saved_does_not_matter(tmp_path, data):
    (tmp_path / "saved.json").write_bytes(data)
    assert kvpass.plan(tmp_path / "saved.json").as_dict() == plan_of(tmp_path, LLAMA).as_dict()


def test_numbers_take_the_types_that_the_class_declares(tmp_path):
    text = {"hidden_size": 72.0, "num_attention_heads": 9.0, "rms_norm_eps": 1, "rope_theta": 1e4}
    values = read_config(save(tmp_path, {"model_type": "gemma3", "text_config": text}))
    assert [type(value) for value in values["text_config"].values()] == [int, int, float, float]
    assert transformers.Gemma3Config(**values).text_config.hidden_size == 72


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "is empty"),
        (b'{"n_head": 4,\n}', "not valid JSON.*line 2"),
        (b"[1]", "must hold a JSON object"),
        (b'{"name": "caf\xe9"}', "not UTF-8"),
        (b'{"n_head": 4, "n_head": 8}', "n_head twice"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "nested more than"),
        (b"[" * 100_000, "nested more than"),
        (b" " * (MAX_CONFIG_BYTES + 1), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_name_the_cause(tmp_path, data, cause):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(KVPassError, match=cause):
        read_config(tmp_path)


def test_missing_paths_are_refused(tmp_path):
    with pytest.raises(KVPassError, match="holds no config"):
        read_config(tmp_path)
    with pytest.raises(KVPassError, match="not a file, a folder or a hub id"):
        read_config(str(tmp_path / "absent"))
    with pytest.raises(KVPassError, match="hub id or a path"):
        read_config(None)


def test_a_native_release_is_found_by_its_params_file(tmp_path):
    (tmp_path / "params.json").write_text('{"n_heads": 4}')
    assert read_config(tmp_path) == {"n_heads": 4}


def test_a_hub_id_fetches_the_config_alone(tmp_path, monkeypatch):
    asked = []

    def download(hub_id, name):
        asked.append((hub_id, name))
        return str(save(tmp_path, LLAMA) / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("kvpass.planning.config_file.files_on_hub", lambda *given: ["model.safetensors"])
    assert kvpass.plan("someone/model-1.5").as_dict()["kv_heads"] == 3
    assert asked == [("someone/model-1.5", "config.json")]


def test_a_failed_download_is_a_refusal(monkeypatch):
    def download(hub_id, name):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(KVPassError, match="did not deliver it: no route"):
        read_config("someone/model")
