"""Config keys that mean the same thing, in order of precedence."""

from kvpass.planning.limits import MAX_HEADS, MAX_LAYERS, MAX_WIDTH

# A decoder cut from an encoder-decoder keeps the encoder's numbers under the usual names.
LAYERS = (
    "decoder_layers",
    "num_decoder_layers",
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "num_transformer_layers",
)
QUERY_HEADS = (
    "num_attention_heads_per_layer",
    "decoder_attention_heads",
    "num_decoder_attention_heads",
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "num_query_heads",
    "attention_heads",
)
KV_HEADS = (
    "num_key_value_heads_per_layer",
    "num_key_value_heads",
    "num_kv_heads",
    "n_kv_heads",
    "n_kv_head",
    "n_head_kv",
    "num_heads_kv",
    "kv_n_heads",
    "attn_config.kv_n_heads",
    "num_query_groups",
    "n_query_groups",
    "num_attention_groups",
)
HIDDEN_WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "model_dim", "dim")
HEAD_WIDTH = (
    "head_dim",
    "attention_head_dim",
    "kv_channels",
    "head_size",
    "hidden_size_per_head",
    "dim_head",
    "d_head",
    "d_kv",
)
CONTEXT = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "max_context_length",
    "max_target_positions",
    "seq_length",
    "n_ctx",
    "model_max_length",
)
WINDOW = ("sliding_window", "sliding_window_size", "attention_window_size", "interleaved_sliding_window")
TEXT_MODEL = ("text_config", "llm_config", "language_config", "language_model_config", "thinker_config")

# The numbers that size a cache, each with its largest accepted value.
SIZE_LIMITS = {
    **dict.fromkeys(LAYERS, MAX_LAYERS),
    **dict.fromkeys(QUERY_HEADS + KV_HEADS, MAX_HEADS),
    **dict.fromkeys(HIDDEN_WIDTH + HEAD_WIDTH, MAX_WIDTH),
}
