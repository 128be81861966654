"""Checkpoints as they are published: nested in other models, partly quantised, or with experts one by one."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from iree.runtime import ParameterIndex
from safetensors.torch import load_file, save_file

import kvpass
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.frontend.hf_model import EAGER, load_model
from kvpass.quantisation.config import CODE_BITS, read_quantisation
from kvpass.quantisation.tensor import QuantisedTensor, plain
from support.commands import run_kvpass
from support.matching import TINY_BOUND
from support.quantised import CHECKPOINTS, config_of, state_of
from support.tiny_models import (
    DEFAULTS,
    edit_config,
    logits_in_phases,
    random_ids,
    randomise,
    reference_logits,
)

# With the MLP half as wide as the model, a gate and up projection is square, and would load either way round.
TEXT = DEFAULTS | {"hidden_size": 64, "head_dim": 16, "intermediate_size": 32, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0},
    "num_experts": 3,
    "shared_expert_intermediate_size": 32,
}
MODELS = {
    "gemma3": {"text_config": TEXT, "vision_config": TOWER | {"image_size": 32}, "image_token_index": 100},
    "qwen3_vl_moe": {"text_config": TEXT | EXPERTS | MROPE | {"num_experts": 3}, "vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"text_config": TEXT | EXPERTS | HYBRID, "vision_config": QWEN_TOWER},
    "llama4_text": TEXT | {"num_local_experts": 3, "intermediate_size_mlp": 32},
    "gpt_oss": TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "mixtral": TEXT | {"num_local_experts": 3},
}
IGNORED = r".*(vis(ual|ion)|projector|lm_head|embed|router|gate$|in_proj_[ab])"


def one_by_one(model_type, tensors):
    """As a quantiser rebuilds the experts that transformers saves stacked."""
    is_turned = model_type in ("llama4_text", "gpt_oss")
    for key in [key for key in tensors if re.search(r"experts\.(gate_up|down)_proj(_bias)?$", key)]:
        mixture, _, name = key.rpartition(".")
        part = "bias" if name.endswith("_bias") else "weight"
        for number, each in enumerate(tensors.pop(key)):
            rows = each.T if is_turned and part == "weight" else each
            halves = (rows[::2], rows[1::2]) if model_type == "gpt_oss" else rows.chunk(2)
            pieces = zip(("gate", "up"), halves, strict=True) if "gate" in name else [("down", rows)]
            tensors |= {f"{mixture}.{number}.{own}_proj.{part}": piece for own, piece in pieces}


def upload(folder, model_type, ignored=IGNORED):
    """Gives the model. Its matrices lie on a grid, so that packing changes none of them."""
    config = transformers.AutoConfig.for_model(model_type, **MODELS[model_type])
    has_tower = "vision_config" in MODELS[model_type]
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    randomise(model := auto.from_config(config, **EAGER), 0)
    for each in model.parameters():
        each.data = (each * 16).round().clamp(-8, 7) / 16 if each.dim() > 1 else each.data
    model.save_pretrained(folder)
    one_by_one(model_type, tensors := load_file(folder / "model.safetensors"))
    for key, weight in list(tensors.items()):
        if (
            weight.dim() == 2
            and key.endswith(".weight")
            and not re.match(ignored, key.removesuffix(".weight"))
        ):
            codes = (tensors.pop(key) * 16 + 8).to(torch.uint8)
            tensors[f"{key}_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)
            tensors[f"{key}_scale"] = torch.full((len(weight), weight.shape[1] // 32), 1 / 16).half()
            tensors[f"{key}_shape"] = torch.tensor(weight.shape)
    tensors = {key: each.contiguous().clone() for key, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stated = config_of(CHECKPOINTS / "ct-int4")["quantization_config"] | {"ignore": [f"re:{ignored}"]}
    edit_config(folder, quantization_config=stated)
    return model.eval()


def planned_bytes(folder):
    return kvpass.plan(folder).as_dict()["devices"][0]["weight_bytes"]


def loaded(folder):
    return load_model(find_checkpoint(folder))


@pytest.mark.parametrize("model_type", MODELS)
def test_every_weight_finds_its_place_and_stays_packed(tmp_path, model_type):
    expected, state = upload(tmp_path, model_type).state_dict(), loaded(tmp_path).state_dict()
    for key, weight in state.items():
        saved = expected.get(key, expected.get(key.replace("model.", "model.language_model.", 1)))
        assert torch.equal(plain(weight), saved), key
        is_projection = re.search(r"proj(_qkv|_z)?(\.weight)?$", key) and not re.match(IGNORED, key)
        assert isinstance(weight, QuantisedTensor) == bool(is_projection), key


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl_moe", "qwen3_5_moe", "llama4_text", "gpt_oss"])
def test_it_matches_with_its_projections_packed(tmp_path, model_type):
    ids, folder, index = random_ids(42), tmp_path / "artifact", ParameterIndex()
    expected = reference_logits(upload(tmp_path / "model", model_type), ids)
    kvpass.export_model(tmp_path / "model", folder, devices=2, kv_dtype="f32", activations="f32")
    with kvpass.load(folder) as model:
        np.testing.assert_allclose(logits_in_phases(model, ids), expected, rtol=0, atol=TINY_BOUND)
    index.load(str(folder / "model.irpa"))
    stored = sum(entry.length for key, entry in index.items() if re.search(r"down_proj(?!_bias)", key))
    weights = loaded(tmp_path / "model").state_dict().items()
    assert 0 < stored < sum(each.numel() for key, each in weights if re.search(r"down_proj(?!_bias)", key))


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5_moe", "llama4_text", "mixtral"])
def test_the_plan_counts_what_is_packed_and_what_is_ignored(tmp_path, model_type):
    upload(tmp_path, model_type)
    weights = {
        key: each for key, each in loaded(tmp_path).named_parameters() if not re.search("vis|projector", key)
    }
    bits = sum(each.numel() * (4.5 if isinstance(each, QuantisedTensor) else 32) for each in weights.values())
    assert planned_bytes(tmp_path) == bits / 8


@pytest.mark.parametrize("name", ["ct-mixed", "ct-int4-experts", "ct-mxfp4", "ct-nvfp4", "mxfp4-gpt-oss"])
def test_the_plan_counts_each_weight_as_its_own_scheme_packs_it(name):
    def bits(weight):
        if not isinstance(weight, QuantisedTensor):
            return 16
        scheme, groups = weight.scheme, weight.groups
        group = weight.shape[groups.axis] // groups.count if groups.count > 1 else 256
        return CODE_BITS[scheme.codes] + 8 * (scheme.scale_dtype.itemsize + scheme.has_zeros) / group

    packed = sum(each.numel() * bits(each) for each in state_of(CHECKPOINTS / name).values()) / 8
    assert planned_bytes(CHECKPOINTS / name) == pytest.approx(packed, abs=1)


@pytest.mark.parametrize(
    "stated",
    [
        {
            "quant_method": "gptq",
            "dynamic": {"-:.*attn.*": {}, r"+:.*\.down_proj": {"bits": 8}, "(": {}, ".*visual": {"bits": 2}},
        },
        {
            "quant_method": "auto-round",
            "packing_format": "auto_round:auto_gptq",
            "extra_config": {".*attn.*": {"bits": 16}, "model.layers.0.mlp.down_proj": {"bits": 8}},
        },
    ],
    ids=lambda stated: stated["quant_method"],
)
def test_the_plan_counts_modules_with_settings_of_their_own(tmp_path, stated):
    transformers.AutoConfig.for_model("llama", **TEXT, dtype="bfloat16").save_pretrained(tmp_path)
    in_floats = planned_bytes(tmp_path)
    edit_config(tmp_path, quantization_config=stated | {"bits": 4, "group_size": 32, "sym": True})
    assert planned_bytes(tmp_path) == in_floats - 64 * 32 * (2 * (16 - 4.5) + (16 - 8.5)) / 8


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_vl_moe"])
def test_a_layer_with_only_some_experts_quantised_is_refused(tmp_path, model_type):
    upload(tmp_path, model_type, IGNORED + r"|.*experts\.1\.")
    with pytest.raises(kvpass.KVPassError, match=r"cannot stay packed.*--weights int4"):
        loaded(tmp_path)


def test_the_text_models_config_may_say_how_it_is_quantised(tmp_path):
    upload(tmp_path, "gemma3")
    planned, config = planned_bytes(tmp_path), config_of(tmp_path)
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert isinstance(loaded(tmp_path).get_decoder().layers[0].mlp.up_proj.weight, QuantisedTensor)
    assert planned_bytes(tmp_path) == planned


@pytest.mark.parametrize("prefix", ["model.", "language_model.model.", "model.language_model."])
def test_names_are_found_however_the_text_model_was_nested(prefix):
    ignore = [f"{prefix}layers.0.mlp.up_proj", rf"re:{re.escape(prefix)}layers\.1\."]
    stated = config_of(CHECKPOINTS / "ct-int4")["quantization_config"] | {"ignore": ignore}
    config = read_quantisation({"quantization_config": stated})
    found = [
        config.scheme_for(f"model.language_model.layers.{at}.mlp.up_proj", ["Linear"]) for at in (0, 1, 10)
    ]
    assert found == [None, None, *config.schemes]


@pytest.mark.parametrize(
    "name",
    ["mxfp4-gpt-oss", *(pytest.param(each, marks=pytest.mark.full) for each in ("ct-mxfp4", "ct-int4"))],
)
def test_an_artifact_is_no_larger_than_its_checkpoint_and_verifies(compiled, capsys, name):
    folder, index = compiled(CHECKPOINTS / name), ParameterIndex()
    index.load(str(folder / "model.irpa"))
    down = re.compile(r"down_proj(?!_bias|\.weight_shape)")
    saved = sum(
        each.nbytes
        for key, each in load_file(CHECKPOINTS / name / "model.safetensors").items()
        if down.search(key)
    )
    assert sum(entry.length for key, entry in index.items() if down.search(key)) == saved
    assert run_kvpass(capsys, "verify", folder)[0] == 0
