"""A tiny config for each family that docs/models.md lists."""

from support.tiny_models import ABSENT, VOCABULARY

MHA = {"num_key_value_heads": ABSENT}
# The original context is short, so that the scaling changes the logits of a short text.
_STRETCHED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 24}
_ONE_SLIDING = {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 20,
    "q_lora_rank": 14,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 22,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}
_PER_LAYER = {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4 = _ONE_SLIDING | {"global_head_dim": 32, "final_logit_softcapping": 30.0}
_MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
_SHARING = {"num_hidden_layers": 4, "layer_types": _ONE_SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
_DELTA = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_DELTA |= {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
_SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 26,
}
_QWEN3_5 = _DELTA | {
    "rope_parameters": _MULTIMODAL_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
}

# name: (model type, config)
FAMILIES = {
    "llama": ("llama", {}),
    "llama, llama3 scaling": (
        "llama",
        {
            "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | _STRETCHED
        },
    ),
    "llama, linear scaling": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama, YaRN": ("llama", {"rope_parameters": {"rope_type": "yarn"} | _STRETCHED}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {}),
    "gemma2": ("gemma2", _ONE_SLIDING | {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 12}),
    "gemma3": ("gemma3_text", _ONE_SLIDING | {"query_pre_attn_scalar": 12}),
    "opt": ("opt", MHA | {"ffn_dim": 74}),
    "opt, 350M layout": (
        "opt",
        MHA | {"ffn_dim": 74, "word_embed_proj_dim": 20, "do_layer_norm_before": False},
    ),
    "codegen": ("codegen", MHA | {"num_attention_heads": 8, "rotary_dim": 4}),
    "gpt2": ("gpt2", MHA),
    "gptj": ("gptj", MHA | {"rotary_dim": 4}),
    "gpt_neox": ("gpt_neox", MHA),
    "falcon, multi-query": ("falcon", MHA),
    "falcon, new decoder": ("falcon", MHA | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "gpt_bigcode": ("gpt_bigcode", MHA),
    "starcoder2": ("starcoder2", {"sliding_window": 30}),
    "bloom": ("bloom", MHA),
    "mpt": ("mpt", MHA | {"max_seq_len": 96}),
    "mixtral": ("mixtral", {"num_local_experts": 5}),
    "qwen3_moe": ("qwen3_moe", {"moe_intermediate_size": 22, "num_experts": 7, "num_experts_per_tok": 3}),
    "deepseek_v3": ("deepseek_v3", _LATENT),
    "gpt_oss": ("gpt_oss", _ONE_SLIDING | {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "cohere": ("cohere", {"logit_scale": 1.0}),
    "deepseek_v2": ("deepseek_v2", _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "phimoe": ("phimoe", {"num_local_experts": 5, "attention_bias": True, "lm_head_bias": True}),
    "qwen3_vl": (
        "qwen3_vl",
        {
            "text_config": {"head_dim": 16, "rope_parameters": _MULTIMODAL_ROPE},
            "vision_config": _TOWER | {"deepstack_visual_indexes": [0]},
        },
    ),
    "gemma3n": (
        "gemma3n_text",
        _ONE_SLIDING
        | _PER_LAYER
        | _SHARING
        | {"laurel_rank": 8, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | _PER_LAYER | _SHARING),
    "gemma4, experts": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22},
    ),
    "llama4": (
        "llama4_text",
        {"head_dim": 16, "no_rope_layer_interval": 2, "floor_scale": 8, "attention_chunk_size": 13}
        | {"intermediate_size_mlp": 74, "num_local_experts": 5, "num_experts_per_tok": 2},
    ),
    "qwen3_5": ("qwen3_5", {"text_config": _QWEN3_5, "vision_config": _TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": _QWEN3_5 | _SHARED_EXPERT, "vision_config": _TOWER}),
    "qwen3_next": ("qwen3_next", _DELTA | _SHARED_EXPERT),
    "kimi_linear": (
        "kimi_linear",
        _LATENT
        | {"layer_types": _DELTA["layer_types"], "linear_num_heads": 5, "linear_head_dim": 12}
        | {"q_lora_rank": None, "first_k_dense_replace": 2},
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 2, "conv_bias": True}),
    "granitemoehybrid": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"], "num_local_experts": 5, "shared_intermediate_size": 26}
        | {"mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 16},
    ),
    "nemotron_h": (
        "nemotron_h",
        {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "num_hidden_layers": ABSENT}
        | {
            "head_dim": 16,
            "mamba_num_heads": 8,
            "mamba_head_dim": 6,
            "ssm_state_size": 10,
            "n_groups": 2,
            "chunk_size": 16,
        },
    ),
    "jamba": (
        "jamba",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 6},
    ),
}
# Layers that share a cache stay on one device, so two more come before them.
GEMMA4_IN_STAGES = (
    "gemma4_text",
    FAMILIES["gemma4"][1] | {"num_hidden_layers": 6, "layer_types": _ONE_SLIDING["layer_types"] * 3},
)
