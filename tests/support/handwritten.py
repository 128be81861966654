"""A decoder in plain PyTorch, written as people write them."""

import torch
from torch.nn import functional

from support.tiny_models import VOCABULARY

WIDTH, HEAD_WIDTH, CONTEXT = 24, 8, 64


class Decoder(torch.nn.Module):
    """Four query heads on two KV heads. `mask` and `positions` each name a way to write those."""

    def __init__(self, mask, positions):
        super().__init__()
        self.mask, self.positions = mask, positions
        self.tokens, self.places = torch.nn.Embedding(VOCABULARY, WIDTH), torch.nn.Embedding(CONTEXT, WIDTH)
        self.norm, self.qkv = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 8 * HEAD_WIDTH)
        self.out, self.head = torch.nn.Linear(4 * HEAD_WIDTH, WIDTH), torch.nn.Linear(WIDTH, VOCABULARY)
        self.sinks = torch.nn.Parameter(torch.zeros(4))
        self.register_buffer("lower", torch.ones(1, 1, CONTEXT, CONTEXT).tril())
        self.register_buffer("slopes", torch.tensor([0.5, 0.25, 0.1, 0.03]))

    def forward(self, ids):
        count = ids.shape[1]
        x = self.tokens(ids)
        if self.positions == "arange":
            x = x + self.places(torch.arange(count))
        elif self.positions == "slice":
            x = x + self.places.weight[:count]
        elif self.positions == "from the end":
            x = x + self.places(count - 1 - torch.arange(count))
        parts = self.qkv(self.norm(x)).split([4 * HEAD_WIDTH, 2 * HEAD_WIDTH, 2 * HEAD_WIDTH], -1)
        query, key, value = (each.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for each in parts)
        heads = self.attend(query, key.repeat_interleave(2, 1), value.repeat_interleave(2, 1), count)
        return self.head(functional.gelu(x + self.out(heads.transpose(1, 2).flatten(2))))

    def attend(self, query, key, value, count):
        distance = torch.arange(count)[:, None] - torch.arange(count)
        if self.mask in ("is_causal", "none"):
            return functional.scaled_dot_product_attention(query, key, value, is_causal=self.mask != "none")
        if self.mask in ("window", "prefix"):
            window, prefix = (distance >= 0) & (distance < 3), (distance >= 0) | (torch.arange(count) < 4)
            return functional.scaled_dot_product_attention(
                query, key, value, window if self.mask == "window" else prefix
            )
        scores = query @ key.mT / 3
        if self.mask == "buffer":
            return scores.masked_fill(self.lower[:, :, :count, :count] == 0, -torch.inf).softmax(-1) @ value
        if self.mask == "soft cap":
            scores = torch.tanh(scores) * 1.5
        elif self.mask in ("alibi", "curved bias"):
            scores = scores - self.slopes[:, None, None] * distance ** (1 if self.mask == "alibi" else 2)
        scores = scores.masked_fill(distance < 0, -torch.inf)
        if self.mask == "sinks":
            column = self.sinks.view(1, 4, 1, 1).expand(1, 4, count, 1)
            return torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ value
        return scores.softmax(-1) @ value
