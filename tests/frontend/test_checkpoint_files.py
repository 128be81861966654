"""The files that are hashed are the ones that transformers reads, and all lie in the model's folder."""

import gc
import hashlib
import json
import shutil
import tempfile

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import kvpass
from kvpass.frontend.digests import Digests
from kvpass.frontend.encodings import in_plain_utf8
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.frontend.hf_model import load_model
from kvpass.frontend.text import load_text_format
from kvpass.frontend.text_files import save_text_files
from support.tiny_models import changed_copy, edit_config, load_reference


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "checkpoint")


def test_weights_that_the_config_names(tiny, folder):
    edit_config(folder, transformers_weights="other.safetensors")
    identities = set()
    for source in (tiny(), tiny(seed=1)):
        shutil.copy(source / "model.safetensors", folder / "other.safetensors")
        checkpoint = find_checkpoint(folder)
        identities.add(checkpoint.identity())
        assert torch.equal(load_model(checkpoint).lm_head.weight, load_reference(source).lm_head.weight)
    assert len(identities) == 2


def test_a_change_after_hashing_is_noticed(folder):
    find_checkpoint(folder).identity(digests := Digests())
    digests.check_unchanged()
    edit_config(folder, rms_norm_eps=0.5)
    with pytest.raises(kvpass.KVPassError, match=r"config\.json changed during the export"):
        digests.check_unchanged()


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", "..", "", "a\0b", 7, None])
def test_no_list_of_files_reaches_outside(folder, name):
    (folder / "tokenizer_config.json").write_text(json.dumps({"fast_tokenizer_files": [name]}))
    with pytest.raises(kvpass.KVPassError, match=r"tokenizer_config\.json names .* not a file beside it"):
        find_checkpoint(folder)
    (folder / "tokenizer_config.json").unlink()
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(kvpass.KVPassError, match=r"index\.json names .* not a file beside it"):
        find_checkpoint(folder)
    edit_config(folder, transformers_weights=name or "../a")
    with pytest.raises(kvpass.KVPassError, match=r"/config\.json names .* not a file beside it"):
        find_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("generation_config.json", '{"eos_token_id": [1, 2', "generation_config.json is damaged"),
        ("generation_config.json", '{"eos_token_id": "2"}', "must be a token id"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", "", "cannot load the weights"),
    ],
)
def test_damaged_files(folder, name, text, message):
    (folder / name).write_text(text, encoding="utf-8")
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.export_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_as_an_editor_saves_them(tiny, tmp_path, encoding):
    folder, reference = tmp_path / "checkpoint", load_reference(tiny())
    reference.generation_config.eos_token_id = [7, 9]
    reference.save_pretrained(folder, max_shard_size="100KB")
    backend = Tokenizer(WordLevel({"a": 0, "é": 1, "<end>": 2}, unk_token="a"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template="é\n{{ messages[0].content }}"
    ).save_pretrained(folder)

    def read(output):
        checkpoint = find_checkpoint(folder)
        model = load_model(checkpoint)
        assert torch.equal(model.lm_head.weight, reference.lm_head.weight)
        output.mkdir()
        settings = save_text_files(checkpoint, load_text_format(checkpoint, model.config), model, output)
        return checkpoint.plain_folder, settings, {each.name: each.read_bytes() for each in output.iterdir()}

    _, *clean = read(tmp_path / "clean")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    view, *edited = read(tmp_path / "edited")
    assert edited == clean and edited[0].end_tokens == [7, 9, 2]
    gc.collect()
    assert not view.exists()


def test_the_plain_copies_of_a_killed_process_are_cleared_by_the_next(tmp_path, monkeypatch):
    folder, temporary = tmp_path / "checkpoint", tmp_path / "temporary"
    folder.mkdir(), temporary.mkdir()
    (folder / "config.json").write_text("{}", encoding="utf-8-sig")
    left = temporary / ".kvpass-partial-killed" / "new"  # a dead process holds no lock on it
    left.mkdir(parents=True)
    (left / "config.json").symlink_to(folder / "config.json")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    views = [in_plain_utf8(folder, monkeypatch) for _ in range(2)]
    assert set(temporary.iterdir()) == {view.parents[1] for view in views}
    assert [json.loads((each / "config.json").read_bytes()) for each in (folder, *views)] == [{}] * 3


def test_a_shard_that_is_cut_short_or_missing(tiny, tmp_path):
    load_reference(tiny()).save_pretrained(tmp_path, max_shard_size="100KB")
    shard = find_checkpoint(tmp_path).weight_files[-1]
    shard.write_bytes(shard.read_bytes()[:-4])
    with pytest.raises(kvpass.KVPassError, match="cannot load the weights"):
        kvpass.export_model(tmp_path)
    shard.unlink()
    with pytest.raises(kvpass.KVPassError, match=f"{shard.name} are missing"):
        kvpass.export_model(tmp_path)


def test_the_identity_is_the_one_that_saved_caches_carry(tmp_path):
    files = {"config.json": b"{}", "model.safetensors": b"weights", "notes.txt": b"x", "other.py": b""}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    listed = [(name, hashlib.sha256(files[name]).hexdigest()) for name in list(files)[:3]]
    assert find_checkpoint(tmp_path).identity() == hashlib.sha256(repr(listed).encode()).hexdigest()


@pytest.mark.parametrize("call", [kvpass.plan, kvpass.export_model])
def test_gguf_is_refused_as_such(tmp_path, call):
    for name in ("model-Q4_0.gguf", "sha256-1234"):
        (tmp_path / name).write_bytes(b"GGUF\3\0\0\0")
    (tmp_path / "nested" / "Q8_0").mkdir(parents=True)
    (tmp_path / "nested" / "Q8_0" / "model-00001-of-00002.gguf").touch()
    for model in (tmp_path, *tmp_path.iterdir(), "someone/model-GGUF:latest", "hf.co/someone/model:Q4_K_M"):
        with pytest.raises(kvpass.KVPassError, match=r"is in GGUF.*give the model that it was made from"):
            call(model)


def test_a_plan_says_that_gguf_beside_a_config_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "model-Q4_0.gguf").touch()
    assert kvpass.plan(folder).as_dict()["export_refusal"] is None
    (folder / "model.safetensors").unlink()
    assert "is in GGUF" in kvpass.plan(folder).as_dict()["export_refusal"]


def draft_layer(tensors):
    tensors |= {key.replace(".1.", ".2."): each.clone() for key, each in tensors.items() if ".1." in key}


def other_tower(tensors):
    tensors["audio_tower.layers.0.per_dim_scale"] = torch.ones(4)


def biases(tensors):
    tensors["model.layers.0.self_attn.q_proj.bias"] = torch.ones(48)


@pytest.mark.parametrize(
    ("change", "declaration"),
    [(draft_layer, {"num_nextn_predict_layers": 1}), (biases, {"attention_bias": True}), (other_tower, {})],
)
def test_tensors_that_the_config_declares_and_the_model_does_not_use(tiny, tmp_path, change, declaration):
    changed_copy(tiny("mistral"), tmp_path, change)
    if declaration:
        with pytest.raises(kvpass.KVPassError, match="the config has no use for"):
            load_model(find_checkpoint(tmp_path))
    edit_config(tmp_path, **declaration)
    torch.testing.assert_close(
        load_model(find_checkpoint(tmp_path)).state_dict(), load_reference(tiny("mistral")).state_dict()
    )
