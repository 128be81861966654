"""The forms in which one model's weights are saved all give the same archive."""

import json
import pickle
import shutil

import pytest
import safetensors.torch
import torch

import kvpass
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.frontend.hf_model import load_model
from kvpass.frontend.stored_weights import StoredWeights
from support.families import FAMILIES
from support.matching import assert_matches
from support.tiny_models import load_reference


def resaved(source, folder, change=lambda tensors: tensors, *, as_bin=False, shards=1):
    tensors = change(safetensors.torch.load_file(source / "model.safetensors"))
    folder.mkdir(exist_ok=True)
    shutil.copy(source / "config.json", folder)
    stem, suffix = ("pytorch_model", ".bin") if as_bin else ("model", ".safetensors")
    names = {
        key: f"{stem}-{number % shards}{suffix}" if shards > 1 else stem + suffix
        for number, key in enumerate(tensors)
    }
    for name in set(names.values()):
        (torch.save if as_bin else safetensors.torch.save_file)(
            {key: tensors[key] for key in names if names[key] == name}, folder / name
        )
    if shards > 1:
        (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))
    return folder


def with_head(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def without_prefix(tensors):
    """As the first GPT-2 checkpoints have their keys, with the mask that their code kept."""
    return {key.removeprefix("transformer."): each for key, each in tensors.items()} | {
        "h.0.attn.bias": torch.ones(1, 1, 96, 96).tril()
    }


FORMS = {
    "shards": ("llama", {}, {"shards": 3}),
    "bin": ("llama", {}, {"as_bin": True}),
    "bin shards": ("llama", {}, {"as_bin": True, "shards": 2}),
    "a tied head that is saved": ("llama", {"tie_word_embeddings": True}, {"change": with_head}),
    "renamed keys": (*FAMILIES["gpt2"], {"change": without_prefix}),
    "experts that are fused on load": (*FAMILIES["mixtral"], {"as_bin": True, "shards": 2}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_loads_alike(tiny, tmp_path, form):
    model_type, config, saving = FORMS[form]
    source = tiny(model_type, **config)
    plain, other = (
        StoredWeights(load_model(find_checkpoint(each)), "checkpoint")
        for each in (source, resaved(source, tmp_path, **saving))
    )
    for key, tensor in load_reference(source).state_dict().items():
        assert torch.equal(other.read(key), tensor) and other.canonical_key(key) == plain.canonical_key(key)


@pytest.mark.full
@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches(tiny, compiled, tmp_path, form):
    model_type, config, saving = FORMS[form]
    assert_matches(compiled, resaved(tiny(model_type, **config), tmp_path, **saving))


def test_a_saved_head_that_differs_from_the_embedding_is_used_as_transformers_uses_it(
    tiny, compiled, tmp_path
):
    def other_head(tensors):
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}

    assert_matches(compiled, resaved(tiny(tie_word_embeddings=True), tmp_path, other_head))


def in_several_types(tensors):
    """As Qwen3.5 and others keep a few tensors in f32."""
    tensors |= {key: each.bfloat16() for key, each in tensors.items() if "proj" in key or "embed" in key}
    tensors |= {key: each.half() for key, each in tensors.items() if "k_proj" in key}


def test_matrices_of_several_types_are_neither_widened_nor_rounded(tiny, changed, compiled):
    folder = changed(tiny(num_hidden_layers=1), in_several_types)
    loaded = load_model(find_checkpoint(folder)).state_dict()
    for key, saved in safetensors.torch.load_file(folder / "model.safetensors").items():
        assert loaded[key].dtype == saved.dtype and torch.equal(loaded[key], saved), key
    assert_matches(compiled, folder)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bin_file_is_loaded_as_weights_only(tiny, tmp_path):
    folder = resaved(
        tiny(),
        tmp_path / "checkpoint",
        lambda tensors: tensors | {"extra": Payload(tmp_path / "ran")},
        as_bin=True,
    )
    with pytest.raises(kvpass.KVPassError, match="cannot load the weights") as refusal:
        kvpass.export_model(folder)
    assert isinstance(refusal.value.__cause__, pickle.UnpicklingError) and not (tmp_path / "ran").exists()
