"""A model of the first Qwen's design, as a checkpoint's own code.

It has a fused QKV with a bias, no key for the KV heads, and RoPE from a table cut to the input's length.
"""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class FusedConfig(PretrainedConfig):
    model_type = "fused"

    def __init__(
        self,
        vocab_size=101,
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=6,
        seq_length=96,
        **rest,
    ):
        super().__init__(**rest)
        self.vocab_size, self.hidden_size, self.seq_length = vocab_size, hidden_size, seq_length
        self.num_hidden_layers, self.num_attention_heads = num_hidden_layers, num_attention_heads
        self.kv_channels = hidden_size // num_attention_heads


def rotate(heads, cos, sin):
    count = heads.shape[1]
    low, high = heads.unflatten(-1, (2, -1)).unbind(-2)
    return heads * cos[:, -count:] + torch.cat([-high, low], -1) * sin[:, -count:]


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.head_width = config.hidden_size, config.kv_channels
        self.ln_1, self.ln_2 = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width, bias=False)
        self.w1, self.w2 = nn.Linear(width, 70, bias=False), nn.Linear(width, 70, bias=False)
        self.w3 = nn.Linear(70, width, bias=False)

    def forward(self, x, cos, sin):
        count = x.shape[1]
        parts = self.c_attn(self.ln_1(x)).split(x.shape[-1], dim=2)
        query, key, value = (each.view(1, count, -1, self.head_width) for each in parts)
        query, key, value = (
            each.permute(0, 2, 1, 3) for each in (rotate(query, cos, sin), rotate(key, cos, sin), value)
        )
        scores = query @ key.transpose(-1, -2) / torch.full([], self.head_width**0.5)
        causal = torch.tril(torch.ones(count, count, dtype=torch.bool)).view(1, 1, count, count)
        scores = torch.where(causal, scores, torch.full([], torch.finfo(scores.dtype).min))
        x = x + self.c_proj((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        normed = self.ln_2(x)
        return x + self.w3(self.w1(normed) * nn.functional.silu(self.w2(normed)))


class FusedForCausalLM(PreTrainedModel):
    config_class = FusedConfig

    def __init__(self, config):
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, config.hidden_size)
        self.h = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.ln_f = nn.RMSNorm(config.hidden_size, 1e-6)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.wte

    def forward(self, input_ids, position_ids=None, **unused):
        width, x = self.config.kv_channels, self.wte(input_ids)
        angles = torch.outer(
            torch.arange(self.config.seq_length).float(), 1e4 ** (-torch.arange(0, width, 2) / width)
        )
        angles = torch.cat([angles, angles], -1)[None, :, None]
        cos, sin = angles.cos()[:, : x.shape[1]], angles.sin()[:, : x.shape[1]]
        for block in self.h:
            x = block(x, cos, sin)
        return CausalLMOutputWithPast(logits=self.lm_head(self.ln_f(x)))
