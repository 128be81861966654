"""StreamingLLM (Xiao et al., 2023) in plain PyTorch, on the weights of a Llama or a Qwen2.

Keys are cached before RoPE, and rotated at each step by their place in the cache.
"""

import torch
from transformers.models.llama.modeling_llama import rotate_half


@torch.no_grad()
def streaming_logits(reference, ids, context, sinks, evicted_at_once):
    body, config = reference.model, reference.config
    caches, logits = [([], []) for _ in body.layers], []
    for token in ids:
        for held in (each for cache in caches for each in cache if len(each) == context):
            del held[sinks : sinks + evicted_at_once]
        hidden = body.embed_tokens(torch.tensor(token))
        cos, sin = (each[0] for each in body.rotary_emb(hidden, torch.arange(len(caches[0][0]) + 1)[None]))
        for layer, (keys, values) in zip(body.layers, caches, strict=True):
            block, normed = layer.self_attn, layer.input_layernorm(hidden)
            query, key, value = (
                projection(normed).view(-1, block.head_dim)
                for projection in (block.q_proj, block.k_proj, block.v_proj)
            )
            keys.append(key)
            values.append(value)
            group = config.num_attention_heads // config.num_key_value_heads
            key, value = (torch.stack(each, 1).repeat_interleave(group, 0) for each in (keys, values))
            query, key = query * cos[-1] + rotate_half(query) * sin[-1], key * cos + rotate_half(key) * sin
            seen = slice(-(getattr(block, "sliding_window", None) or context), None)
            weights = (torch.einsum("hd,htd->ht", query, key[:, seen]) * block.scaling).softmax(-1)
            hidden = hidden + block.o_proj(torch.einsum("ht,htd->hd", weights, value[:, seen]).flatten())
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        logits.append(reference.lm_head(body.norm(hidden)))
    return torch.stack(logits).numpy()
