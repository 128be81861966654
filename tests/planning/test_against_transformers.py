"""The reading of a config, held against what transformers' model code writes to its cache."""

import pytest
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvpass import KVPassError
from kvpass.planning.topology import read_topology
from planning.configs import shapes
from planning.observed import observe_layers

SMALL = {"hidden_size": 384, "num_attention_heads": 12, "num_hidden_layers": 6}
# Given to every type alike: many types ignore some of these keys, and the reading must ignore the same.
ODD = SMALL | {"num_key_value_heads": 3, "head_dim": 48, "sliding_window": 7}
LATENT = SMALL | {"num_key_value_heads": 12, "kv_lora_rank": 24, "qk_rope_head_dim": 8}

CASES = {
    "llama": ODD,
    "mistral": ODD,
    "exaone": ODD,
    "qwen2": ODD | {"use_sliding_window": True, "max_window_layers": 4},
    "qwen3_moe": ODD,
    "starcoder2": ODD,
    "phi3": ODD,
    "minimax": ODD,
    "phi": SMALL | {"num_key_value_heads": None},
    "olmoe": SMALL | {"num_key_value_heads": 3, "sliding_window": 7},
    "gpt2": ODD,
    "gpt_neox": SMALL | {"num_key_value_heads": 3},
    "gpt_bigcode": SMALL | {"num_key_value_heads": 12},
    "gpt_neo": SMALL | {"attention_types": [[["global", "local"], 3]]},
    "falcon": SMALL | {"new_decoder_architecture": True, "num_kv_heads": 12},
    "bloom": {"n_embed": 96, "n_layer": 2, "num_attention_heads": 4},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window_pattern": 3},
    "gemma3n_text": ODD | {"num_hidden_layers": 10, "num_kv_shared_layers": 4},
    "gemma4_text": ODD | {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    "llama4_text": ODD | {"attention_chunk_size": 16},
    "mimo_v2_flash": ODD | {"v_head_dim": 16},
    "laguna": ODD | {"num_attention_heads_per_layer": [12, 6] * 3},
    "inkling_text": ODD | {"swa_num_attention_heads": 8, "swa_num_key_value_heads": 4, "swa_head_dim": 16},
    "deepseek_v3": LATENT,
    "mistral_large4": {"text_config": LATENT},
    "longcat_flash": {"num_layers": 2},
    "jamba": ODD | {"attn_layer_period": 3, "attn_layer_offset": 1},
    "bamba": ODD | {"attn_layer_indices": [1, 4], "mamba_n_heads": 12},
    "lfm2": ODD | {"full_attn_idxs": [2, 5]},
    "nemotron_h": {"hybrid_override_pattern": "M*-*", "num_key_value_heads": 2},
    "qwen3_next": ODD | {"full_attention_interval": 3},
    "recurrent_gemma": SMALL | {"num_key_value_heads": 1},
    "dory": {"n_recurrent_loops": 3},
}


def read(values):
    return shapes(read_topology(values).cached_layers)


@pytest.mark.parametrize("model_type", CASES)
def test_reading_matches_the_model_code(model_type):
    values = {"model_type": model_type, **CASES[model_type]}
    assert read(values) == observe_layers(values)


@pytest.mark.full
@pytest.mark.parametrize("overrides", [{}, ODD], ids=["defaults", "odd"])
def test_every_causal_model_is_read_right_or_refused(overrides):
    matched, misread = [], {}
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        nested = "text_config" in CONFIG_MAPPING[model_type].sub_configs
        values = {
            "model_type": model_type,
            **({"text_config": overrides} if nested and overrides else overrides),
        }
        try:
            reading = read(values)
        except KVPassError:
            continue
        try:
            observed = observe_layers(values)
        except Exception:  # not every model can be built from these values, or run without data
            continue
        if reading == observed:
            matched.append(model_type)
        elif observed:  # the first GPT's code keeps no cache
            misread[model_type] = (reading[0], len(reading), observed[0], len(observed))
    assert not misread, str(misread)
    assert len(matched) > 100
