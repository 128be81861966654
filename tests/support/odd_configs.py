"""What shrinking by the keys' names does not get right, or a config class has no working default for."""

_GLM_ROPE = {"text_config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}
_COMPASS = {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        kind: {"rope_type": "default", "rope_theta": 1e4} for kind in ("sliding_attention", "full_attention")
    },
}
_QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 48}
_QWEN4 |= {"indexer_compress_ratio": 4}
_LOOP = {
    "num_hidden_layers": 6,
    "layer_types": ["hybrid_sliding", "hybrid"] * 3,
    "mlp_layer_types": ["dense", *["sparse"] * 5],
    "n_layers_per_attn_res_block": 2,
    "loop_layer_index_start": 2,
    "loop_layer_index_end": 4,
}
_RANKS = {"q_lora_rank": 256, "kv_lora_rank": 256}
# With YaRN's factor of 2048, or with 8 layers, transformers' own f32 is off by over 1e-4.
_MISTRAL_LARGE = {
    "rope_parameters": {"factor": 2.0},
    "num_hidden_layers": 2,
    "layer_types": ["indexed_attention"] * 2,
    "indexer_types": ["full"] * 2,
    "mlp_layer_types": ["dense", "sparse"],
    "no_rope_layers": [1, 0],
    "kv_source_layers": [0, 1],
}
_EVEN_PATCHES = {"vision_config": {"image_size": 128}}
_MOLMO = {"adapter_config": {"vision_feature_layer": [0, 0]}}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
}

# By model type, what is changed after shrinking.
CHANGES = {
    "apertus1p5": {"image_token_offset": 256, "audio_token_offset": 288}
    | {"vision_config": {"codebook_size": 32, "base_channels": 32}, "audio_config": {"codebook_size": 32}},
    "blt": {
        "decoder_config": {"hidden_size_global": 512},
        "global_config": {"encoder_cross_output_size": 512},
    },
    "diffusion_gemma": {"text_config": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 48}},
    "hunyuan_vl": {"text_config": {"rope_parameters": {"mrope_section": [16] * 4}}},
    "inkling2_loop": {"text_config": _LOOP},
    "inkling2_loop_text": _LOOP,
    **dict.fromkeys(("idefics3", "smolvlm"), _EVEN_PATCHES),
    "janus": {"vq_config": {"base_channels": 32}},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    # Their scores are not scaled, so heads of 256 would make attention all but one-hot.
    "gemma3n": {"text_config": {"head_dim": 32}},
    "gemma3n_text": {"head_dim": 32},
    "gemma4_text": {"head_dim": 32},
    "emu3": {"vocabulary_map": {"<image>": 319}, "vq_config": {"base_channels": 32}},
    # These scale a latent by the root of the hidden size over its rank.
    **dict.fromkeys(("longcat_flash", "dots3_note_text"), _RANKS),
    "dots3_note": {"text_config": _RANKS},
    "chameleon": {"vocabulary_map": {"<image>": 319, "IMGIMGBZ": 318}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    },
    "gemma4": {"text_config": _GEMMA4_EXPERTS},
    **dict.fromkeys(("glm46v", "glm4v", "glmga"), _GLM_ROPE),
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/1",
        "spatial_target_layers": [1],
    },
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mistral_large4": {"text_config": _MISTRAL_LARGE},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "ovis2": {"hidden_size": 512},
    "perception_lm": {"vision_config": {"model_args": {"embed_dim": 64}}},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "step3p7": {"text_config": {"sliding_window": 16}},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 1856,
    },
    "zamba2": {"attention_hidden_size": 640},
}

# These multiply their vectors by large constants, so those are drawn at the size that they start with.
WITH_SMALL_SCALES = ("dory",)
