"""Changes to a tiny model's tensors that make a narrow cache, or narrow arithmetic, inaccurate."""

BAD = 7  # the one token that overflows


def _singling_out(tensors):
    """Only BAD has anything in the first column of its embedding, and no layer adds to that."""
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][BAD, 0] = 1
    for key, tensor in tensors.items():
        if key.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[0] = 0


def overflowing_key(tensors):
    """In the first layer, and in one column, so that a score is an infinity and no NaN."""
    _singling_out(tensors)
    tensors["model.layers.0.self_attn.k_proj.weight"][3, 0] = 1e6


def overflowing_value(tensors):
    _singling_out(tensors)
    tensors["model.layers.0.self_attn.v_proj.weight"][0, 0] = 1e6


def overflowing_last_value(tensors):
    """Only the tokens within a window of it see this one."""
    _singling_out(tensors)
    tensors["model.layers.1.self_attn.v_proj.weight"][0, 0] = 1e6


def offset_values(tensors):
    """Far from 0 in layer 1, and brought back by the next projection: only their rounding is left."""
    tensors["model.layers.1.self_attn.v_proj.bias"] += 3000
    output = tensors["model.layers.1.self_attn.o_proj.weight"]
    output -= output.mean(1, keepdim=True)


def unused_outlier(tensors):
    """A huge input that no weight meets: it only coarsens the unit of those beside it."""
    tensors["model.layers.1.post_attention_layernorm.weight"][0] = 1e4
    for name in ("gate", "up"):
        tensors[f"model.layers.1.mlp.{name}_proj.weight"][:, 0] = 0


def large_key_bias(tensors):
    """As Qwen2.5 has, in RoPE's slowest columns."""
    tensors["model.layers.0.self_attn.k_proj.bias"].view(2, 2, -1)[..., -1] = 300


def large_keys(tensors):
    """The same function, with keys near f16's limit in layer 0."""
    tensors["model.layers.0.self_attn.k_proj.weight"] *= 2**13
    tensors["model.layers.0.self_attn.q_proj.weight"] /= 2**13


def one_logit_is_nan(tensors):
    tensors["lm_head.weight"][50, 3] = float("nan")


def without_bad(ids):
    return [token + (token == BAD) for token in ids]
