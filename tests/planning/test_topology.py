"""Configs that transformers cannot explain, and configs that must be refused."""

import pytest

from kvpass import KVPassError
from planning.configs import LLAMA, UNKNOWN, plan_of, shapes

OWN_CODE = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
MPT = {"model_type": "mpt", "d_model": 192, "n_heads": 12, "n_layers": 4}
FALCON = UNKNOWN | {"model_type": "falcon"}


@pytest.mark.parametrize(
    ("values", "kv_heads"),
    [
        (UNKNOWN, 12),
        (UNKNOWN | {"n_head_kv": None}, 12),
        *[(UNKNOWN | {key: 3}, 3) for key in ("n_head_kv", "num_kv_heads", "n_kv_heads", "num_query_groups")],
        (UNKNOWN | {"attn_config": {"kv_n_heads": 2}}, 2),
        (UNKNOWN | {"multi_query": True}, 1),
        (UNKNOWN | {"multi_query": True, "num_kv_heads": 12}, 1),
        (UNKNOWN | {"multi_query": True, "n_head_kv": 4}, 4),
        (UNKNOWN | {"multi_query_attention": True, "multi_query_group_num": 2}, 2),
        (UNKNOWN | {"multi_query_attention": False, "multi_query_group_num": 2}, 12),
        ({"dim": 192, "hidden_dim": 500, "n_layers": 4, "n_heads": 12, "n_kv_heads": 6}, 6),
        (FALCON | {"num_kv_heads": 12, "multi_query": True}, 1),
        (FALCON | {"num_kv_heads": 4, "multi_query": True, "new_decoder_architecture": True}, 4),
        (MPT | {"attn_config": {"attn_type": "multiquery_attention"}}, 1),
        (MPT | {"attn_config": {"attn_type": "grouped_query_attention", "kv_n_heads": 3}}, 3),
        (UNKNOWN | {"model_type": "gpt2", "attention_head_type": "multiquery"} | OWN_CODE, 1),
        (UNKNOWN | {"model_type": "llava", "num_key_value_heads": 2}, 2),
        ({"model_type": "made-up-vl", "llm_config": UNKNOWN | {"num_key_value_heads": 4}}, 4),
        ({"model_type": "llava", "text_config": UNKNOWN | {"num_key_value_heads": 4}}, 4),
        (UNKNOWN | {"model_type": "qwen2_vl", "num_key_value_heads": 2}, 2),
        (UNKNOWN | {"model_type": "deepseek_v2", "use_mla": False, "kv_lora_rank": None}, 12),
    ],
)
def test_aliases_of_the_kv_head_count(tmp_path, values, kv_heads):
    assert shapes(plan_of(tmp_path, values).cached_layers) == [(12, kv_heads, 16, 16, None)] * 4


@pytest.mark.parametrize(
    ("keys", "cached", "uncached"),
    [
        ({"layer_types": ["conv", "full_attention", "mamba", "attention"]}, [1, 3], {"recurrent"}),
        ({"hybrid_override_pattern": "M-*M"}, [2], {"recurrent", "attention-free"}),
        ({"attn_layer_period": 2, "attn_layer_offset": 0}, [0, 2], {"recurrent"}),
        ({"full_attention_interval": 2}, [1, 3], {"recurrent"}),
        ({"attn_type_list": [0, 0, 1, 0]}, [2], {"recurrent"}),
        ({"attn_layer_indices": [3]}, [3], {"recurrent"}),
        ({"cross_attention_layers": [1]}, [0, 2, 3], {"cross-attention"}),
        ({"num_kv_shared_layers": 1}, [0, 1, 2], {"cache-sharing"}),
        ({"use_cla": True, "cla_share_factor": 2}, [0, 2], {"cache-sharing"}),
    ],
)
def test_layers_that_own_no_cache(tmp_path, keys, cached, uncached):
    plan = plan_of(tmp_path, UNKNOWN | keys)
    assert [layer.index for layer in plan.cached_layers] == cached
    assert set(plan.as_dict(weights=False)["uncached_layers"]) == uncached


@pytest.mark.parametrize(
    ("values", "windows"),
    [
        (UNKNOWN | {"sliding_window": 8}, [8, 8, 8, 8]),
        (UNKNOWN | {"sliding_window": 8, "use_sliding_window": False}, [None] * 4),
        (UNKNOWN | {"sliding_window": 8, "sliding_window_pattern": 2}, [8, None, 8, None]),
        (UNKNOWN | {"sliding_window": 8, "sliding_window_pattern": "LLLG"}, [8, 8, 8, None]),
        (UNKNOWN | {"sliding_window": 8, "max_window_layers": 3}, [None, None, None, 8]),
        (UNKNOWN | {"sliding_window": [None, 8]}, [None, 8, None, 8]),
        (UNKNOWN | {"model_type": "gpt_neo", "attention_types": [[["global", "local"], 2]]}, [None, 256] * 2),
        (LLAMA | {"sliding_window": 8}, [None] * 4),
        (UNKNOWN | {"model_type": "modernbert-decoder", "sliding_window": 8}, [None, 8, 8, None]),
        (LLAMA | {"model_type": "unlimited_ocr_text", "sliding_window": 8}, [None] * 4),
        (
            LLAMA | {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"] * 2},
            [None, 4096] * 2,
        ),
    ],
)
def test_windows(tmp_path, values, windows):
    assert [layer.window for layer in plan_of(tmp_path, values).cached_layers] == windows


def test_head_counts_per_layer(tmp_path):
    values = {"num_transformer_layers": 2, "head_dim": 8, "num_query_heads": [4, 6], "num_kv_heads": [2, 3]}
    plan = plan_of(tmp_path, values, devices=2, context=10)
    assert shapes(plan.cached_layers) == [(4, 2, 8, 8, None), (6, 3, 8, 8, None)]
    assert plan.cache_bytes == ((1 + 2) * 64 * 16 * 2,) * 2


def test_blocks_state_a_group_size_not_a_count(tmp_path):
    blocks = [
        {"n_heads_in_group": 4},
        {"no_op": True},
        {"n_heads_in_group": 12},
        {"replace_with_linear": True},
    ]
    values = UNKNOWN | {"num_key_value_heads": None, "block_configs": [{"attention": b} for b in blocks]}
    assert [(x.index, x.kv_heads) for x in plan_of(tmp_path, values).cached_layers] == [(0, 3), (2, 1)]


def test_a_latent_counts_once(tmp_path):
    plan = plan_of(tmp_path, UNKNOWN | {"num_key_value_heads": 12, "kv_lora_rank": 32, "qk_rope_head_dim": 8})
    assert (plan.kind, plan.as_dict()["kv_elements_per_token"]) == ("mla", 4 * 40)


def test_each_number_names_its_key_or_default(tmp_path):
    values = {"model_type": "gemma3", "text_config": {"num_hidden_layers": 2}}
    sources = plan_of(tmp_path, values).as_dict(weights=False)["sources"]
    assert sources["layers"] == "text_config.num_hidden_layers"
    assert sources["kv_heads"] == "num_key_value_heads (default of Gemma3TextConfig)"


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (UNKNOWN, "does not know the model type 'made-up'"),
        (UNKNOWN, "assumed one for each query head"),
        (UNKNOWN | {"kv_reuse_every": 2}, "do not change the cache: kv_reuse_every"),
        (UNKNOWN | {"model_type": "gpt_neox", "num_key_value_heads": 3}, "code does not read it: assumed 12"),
        (LLAMA | {"hidden_act": 5}, "LlamaConfig rejects this config"),
    ],
)
def test_assumptions_are_stated(tmp_path, values, said):
    assert said in " ".join(plan_of(tmp_path, values).as_dict()["assumptions"])


def test_a_width_worked_out_from_a_default_says_so(tmp_path):
    sources = plan_of(tmp_path, {"model_type": "llama", "num_attention_heads": 8}).as_dict()["sources"]
    assert sources["key_width"] == "hidden_size (default of LlamaConfig) / num_attention_heads"


def test_the_outer_class_decides_a_nested_models_type(tmp_path):
    values = {"model_type": "gemma3", "text_config": {"model_type": None}}
    assert plan_of(tmp_path, values).cached_layers[0].kv_heads == 4


def test_a_known_model_needs_no_assumption(tmp_path):
    assert plan_of(tmp_path, LLAMA).as_dict()["assumptions"] == []


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for values in (LLAMA, UNKNOWN):
        assert plan_of(tmp_path, values | OWN_CODE).as_dict()["cached_layers"] == 4
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        *[({"model_type": name}, "is an encoder[: ]") for name in ("bert", "modernbert", "vit", "clip")],
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "is an encoder:"),
        (UNKNOWN | {"architectures": ["NewForMaskedLM"]}, "is an encoder:"),
        *[({"model_type": name}, "encoder-decoder") for name in ("t5", "bart", "whisper")],
        (UNKNOWN | {"is_encoder_decoder": True}, "encoder-decoder"),
        *[({"model_type": name}, "has no attention") for name in ("mamba", "mamba2", "rwkv", "xlstm")],
        (UNKNOWN | {"model_type": "rwkv6"}, "has no attention"),
        (UNKNOWN | {"layer_types": ["mamba"] * 4}, "no layer has attention"),
        (UNKNOWN | {"layer_types": ["novel"] * 4}, "'novel', whose cache kvpass cannot size"),
        (UNKNOWN | {"layer_types": ["attention"]}, "layer_types has 1 entries for 4 layers"),
        (UNKNOWN | {"layer_types": ["sliding_attention"] * 4}, "sliding_window is not set"),
        (UNKNOWN | {"num_kv_heads": [3, 3]}, "num_kv_heads has 2 entries"),
        (UNKNOWN | {"num_kv_heads": 3, "n_head_kv": 4}, "num_kv_heads is 3, but n_head_kv is 4"),
        (UNKNOWN | {"multi_query": "false"}, "multi_query must be true or false"),
        (UNKNOWN | {"hidden_size": 100}, "hidden_size must be a multiple"),
        (UNKNOWN | {"n_head_kv": 5}, "n_head_kv gives 5 KV heads, which do not divide"),
        (LLAMA | {"num_key_value_heads": 2}, "num_key_value_heads gives 2 KV heads, which do not divide"),
        (LLAMA | {"model_type": "mistral", "sliding_window": -4}, "sliding_window must be"),
        ({"model_type": "llava", "text_config": LLAMA | {"head_dim": 0}}, "text_config.head_dim must be"),
        ({"model_type": "gemma3_text", "hidden_activation": 5}, "Gemma3TextConfig rejects"),
        ({"model_type": "gemma3n_text", "num_hidden_layers": 16}, "cannot work out kv_sharing_modes"),
        ({"name": "some other file"}, "no layer count"),
    ],
)
def test_refusals_say_why(tmp_path, values, reason):
    with pytest.raises(KVPassError, match=reason):
        plan_of(tmp_path, values)


@pytest.mark.parametrize("base", [LLAMA, UNKNOWN], ids=["known", "unknown"])
@pytest.mark.parametrize(
    "key", ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"]
)
def test_impossible_counts_name_their_key(tmp_path, base, key):
    for value in (0, -3, 1.5, True, "3", {}, 10**12, float("nan")):
        with pytest.raises(KVPassError, match=f"^{key} must be a whole number"):
            plan_of(tmp_path, base | {key: value})
