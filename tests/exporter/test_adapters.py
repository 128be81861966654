"""LoRA adapters, against peft with the adapter unmerged."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch

import kvpass
from kvpass.artifact.manifest import read_manifest
from kvpass.frontend.adapter import merge_adapter
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.frontend.hf_model import load_config, load_model
from kvpass.frontend.text import load_text_format
from support.commands import run_kvpass
from support.families import FAMILIES
from support.matching import TINY_BOUND
from support.texts import with_words
from support.tiny_models import (
    VOCABULARY,
    edit_config,
    load_reference,
    logits_in_phases,
    random_ids,
    reference_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_ids(42)


def resized(base, vocab_size):
    model = load_reference(base)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


def tune(base, folder, seed=0, vocab_size=None, **settings):
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    )
    tuned = peft.get_peft_model(resized(base, vocab_size), config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    tuned.save_pretrained(folder)
    return folder


def peft_logits(base, adapter):
    return reference_logits(peft.PeftModel.from_pretrained(load_reference(base), adapter), IDS)


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def adapter(tiny, tmp_path):
    return tune(tiny(), tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "config", "settings"),
    [
        (
            "llama",
            {"dtype": torch.bfloat16},
            {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 1}},
        ),
        ("llama", {"dtype": torch.bfloat16}, {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head", "v_proj"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
        ("llama", {"tie_word_embeddings": True}, {"trainable_token_indices": IDS[:3]}),
        (
            "qwen2",
            {},
            {"bias": "all", "lora_bias": True, "target_modules": ["k_proj"], "layers_to_transform": [1]},
        ),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("mixtral", {}, {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
    ids=str,
)
def test_each_kind_is_merged(tiny, tmp_path, name, config, settings):
    base = tiny(FAMILIES[name][0], **FAMILIES[name][1] | config)
    checkpoint = find_checkpoint(tune(base, tmp_path / "adapter", **settings))
    before = checkpoint.identity()
    logits = reference_logits(merge_adapter(load_model(checkpoint), checkpoint.adapter), IDS)
    np.testing.assert_allclose(logits, peft_logits(base, tmp_path / "adapter"), rtol=0, atol=TINY_BOUND / 2)
    assert np.abs(logits - reference_logits(load_reference(base), IDS)).max() > 0.01
    assert checkpoint.identity() == before


@pytest.mark.parametrize("options", [{"devices": 2}, pytest.param({}, marks=pytest.mark.full)], ids=str)
def test_an_export_matches_peft_and_is_verified(tiny, tmp_path, capsys, options):
    base = tiny(dtype=torch.bfloat16, tie_word_embeddings=True)
    adapter = tune(base, tmp_path / "adapter", target_modules=["q_proj", "down_proj", "lm_head"])
    artifact = kvpass.export_model(adapter, kv_dtype="f32", **options)
    with kvpass.load(artifact) as model:
        np.testing.assert_allclose(
            logits_in_phases(model, IDS), peft_logits(base, adapter), rtol=0, atol=TINY_BOUND
        )
    assert run_kvpass(capsys, "verify", artifact)[0] == 0
    assert kvpass.export_model(base, artifact, adapter=adapter, kv_dtype="f32", **options) == artifact
    assert read_manifest(artifact).options["adapter"] == str(adapter)
    assert run_kvpass(capsys, "verify", artifact)[0] == 0
    assert run_kvpass(capsys, "verify", artifact, "--adapter", "none")[0] == 1


SAVED = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}


@pytest.mark.parametrize(
    ("change", "is_tied", "settings"),
    [
        (3, False, SAVED),
        (3, True, SAVED),
        (-3, True, {}),
        (3, False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (3, True, {"trainable_token_indices": [VOCABULARY + 1]}),
    ],
    ids=str,
)
def test_a_resized_vocabulary_is_merged(tiny, tmp_path, change, is_tied, settings):
    base, size = tiny(dtype=torch.bfloat16, tie_word_embeddings=is_tied), VOCABULARY + change
    checkpoint = find_checkpoint(adapter := tune(base, tmp_path / "adapter", vocab_size=size, **settings))
    ids = list(range(size - 8, size))
    logits = reference_logits(merge_adapter(load_model(checkpoint), checkpoint.adapter), ids)
    expected = reference_logits(peft.PeftModel.from_pretrained(resized(base, size), adapter), ids)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND / 2)


def test_added_tokens_are_exported_if_their_rows_were_saved(tiny, tmp_path, capsys):
    size = VOCABULARY + 3
    adapter = tune(tiny(), tmp_path / "adapter", vocab_size=size, **SAVED)
    artifact = kvpass.export_model(adapter, kv_dtype="f32")
    interface = read_manifest(artifact).interface
    assert interface.vocab_size == interface.logit_count == size
    assert run_kvpass(capsys, "verify", artifact)[0] == 0
    partial = tune(tiny(), tmp_path / "partial", vocab_size=size)
    edit_tensors(partial, lambda tensors: tensors.pop("base_model.model.lm_head.weight"))
    with pytest.raises(kvpass.KVPassError, match="adds tokens, but lacks their rows"):
        kvpass.export_model(partial)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("chat_template.json", "tuned"),
        ("tokenizer_config.json", "tuned"),
        ("tokenizer_config.json", [{"name": "default", "template": "tuned"}]),
    ],
    ids=str,
)
def test_its_chat_template_goes_before_the_base_models(tiny, adapter, tmp_path, name, stored):
    base = with_words(tiny(), tmp_path / "base", [f"w{n}" for n in range(VOCABULARY)])
    (adapter / name).write_text(json.dumps({"chat_template": stored}))
    checkpoint = find_checkpoint(base, adapter=adapter)
    assert load_text_format(checkpoint, load_config(checkpoint)).template == "tuned"


def test_it_is_part_of_the_identity_and_brings_its_tokenizer(tiny, adapter, tmp_path):
    other = tune(tiny(), tmp_path / "other", seed=1)
    identities = [find_checkpoint(tiny(), adapter=each).identity() for each in (None, adapter, other)]
    assert len(set(identities)) == 3 and find_checkpoint(adapter).identity() == identities[1]
    with_words(other, tmp_path / "talking", [f"w{n}" for n in range(VOCABULARY)])
    assert find_checkpoint(tmp_path / "talking").text_files.folder == tmp_path / "talking"


def test_beside_weights_it_takes_a_choice(tiny, adapter, capsys):
    shutil.copytree(tiny(), adapter, dirs_exist_ok=True)
    for command, stream in (("export", 2), ("plan", 1)):
        said = run_kvpass(capsys, command, adapter)[stream]
        assert f"--adapter {adapter}" in said and "--adapter none" in said
    assert find_checkpoint(adapter, adapter=adapter).adapter.folder == adapter
    logits = reference_logits(load_model(find_checkpoint(adapter, adapter="none")), IDS)
    np.testing.assert_array_equal(logits, reference_logits(load_reference(tiny()), IDS))


def test_a_plan_is_of_the_base_model(tiny, adapter):
    assert (
        kvpass.plan(adapter).cache_bytes
        == kvpass.plan(tiny(), adapter=adapter).cache_bytes
        == kvpass.plan(tiny()).cache_bytes
    )


def edit_tensors(folder, change):
    tensors = {
        key: each.clone()
        for key, each in safetensors.torch.load_file(folder / "adapter_model.safetensors").items()
    }
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_adapter(folder, peft_type="PREFIX_TUNING"), "PREFIX_TUNING"),
        (lambda folder: edit_adapter(folder, task_type="SEQ_CLS"), "SEQ_CLS"),
        (lambda folder: edit_adapter(folder, alora_invocation_tokens=[3]), "alora_invocation_tokens"),
        (lambda folder: edit_adapter(folder, layer_replication=[[0, 2], [1, 2]]), "layer_replication"),
        (lambda folder: edit_adapter(folder, use_magic=True), "use_magic"),
        (lambda folder: edit_adapter(folder, r=5), "size mismatch"),
        (lambda folder: edit_adapter(folder, target_modules=["q_proj"]), "unexpected adapter keys"),
        (
            lambda folder: edit_adapter(folder, base_model_name_or_path="/gone/base"),
            "give the base model, and --adapter",
        ),
        (lambda folder: edit_tensors(folder, lambda tensors: tensors.popitem()), "missing adapter keys"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "holds no adapter_model"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(adapter, damage, message):
    damage(adapter)
    with pytest.raises(kvpass.KVPassError, match=message):
        kvpass.export_model(adapter)


def test_a_quantised_base_and_a_folder_that_is_no_adapter(tiny, adapter, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    edit_config(base, quantization_config={"quant_method": "fp8"})
    with pytest.raises(kvpass.KVPassError, match="exactly into quantised weights"):
        kvpass.export_model(base, adapter=adapter)
    with pytest.raises(kvpass.KVPassError, match="holds no adapter_config"):
        kvpass.export_model(tiny(), adapter=base)
