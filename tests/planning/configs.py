"""Small configs for the planning tests."""

import json

import kvpass

LLAMA = {
    "model_type": "llama",
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 4,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
    "vocab_size": 101,
    "dtype": "bfloat16",
}
UNKNOWN = {"model_type": "made-up", "hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 12}


def save(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def plan_of(folder, values, **keywords):
    return kvpass.plan(save(folder, values), **keywords)


def shapes(layers):
    return [(x.query_heads, x.kv_heads, x.key_width, x.value_width, x.window) for x in layers]
