"""The attention kernels over a pool of pages, and what they should give."""

import random

import torch
from torch.nn import functional

from kvpass.cache_spec import CacheSpec, ceil_div, stored_width
from kvpass.targets.kernels.abi import (
    ATTEND,
    CACHE_ELEMENTS,
    WRITE_CACHE,
    Dot,
    partials_floats,
)
from support.buffers import DTYPES, as_tensor, fenced, unwritten

LOWEST = torch.finfo(torch.float32).min
NO_PAGE = -1
I16_ERROR = 2e-3  # some 8 times the deviation that rounding gives a score
SETTINGS = {
    "key_width": 8,
    "value_width": 8,
    "has_norm": False,
    "norms_last": False,
    "has_value_norm": False,
    "rotary_start": 0,
    "rotary_width": 0,
    "interleaved": False,
    "slot_count": 1,
    "context": 40,
    "pool": 1,
    "pools": 3,
    "token_part": 0,
    "token_parts": 1,
    "latent": False,
    "dot": Dot.F32,
    "epsilon": 1e-3,
    "window": 0,
    "chunked": False,
    "has_slopes": False,
    "has_sinks": False,
    "is_read_twice": False,
    "has_lse": True,
    "scale": 0.3,
    "soft_cap": 0.0,
}


def in_int8_steps(heads):
    """For each run of 32 columns: its exact values in steps of its scale, and that scale."""
    for part in heads.split(32, -1):
        bits = (part.abs().amax(-1, keepdim=True) / 127).view(torch.int32)
        scale = ((bits + 0xFFFF) & ~0xFFFF).view(torch.float32)  # rounded up to bf16
        yield part.double() * (1 / scale), scale


def as_cached(heads, dtype):
    if dtype != torch.int8:
        return heads.to(dtype)
    return torch.cat([steps.round() * scale for steps, scale in in_int8_steps(heads)], -1)


def random_heads(*shape):
    """With no value so near a tie between two int8 codes that a CPU without FMA would take the other."""
    while True:
        heads = torch.randn(shape)
        if all(steps.round().equal(steps.float().round().double()) for steps, _ in in_int8_steps(heads)):
            return heads


class Layer:
    """The two kernels over shuffled pages, which are full of NaN whenever they are free."""

    def __init__(self, run_kernel, dtype, head_map, pages=None, **settings):
        self.run, self.dtype, self.head_map = (
            run_kernel,
            DTYPES.get(dtype, torch.int8),
            torch.tensor(head_map),
        )
        counts = {
            "query_heads": len(head_map),
            "kv_heads": head_map[-1] + 1,
            "cache_type": CACHE_ELEMENTS[dtype],
        }
        self.constants = SETTINGS | settings | counts
        vars(self).update(self.constants)
        spec = CacheSpec(self.kv_heads, self.key_width, self.value_width, dtype, token_parts=self.token_parts)
        self.page_rows = self.constants["page_rows"] = spec.page_rows
        self.page_tokens = spec.pool.page_tokens
        widths = [self.key_width] * 2 + [self.value_width] * self.has_value_norm
        self.norm_weights = [torch.rand(width) + 0.5 for width in widths]
        self.slopes, self.sinks = torch.rand(len(head_map)) / 4, 2 * torch.randn(len(head_map))
        columns = (
            stored_width(self.key_width, dtype),
            stored_width(self.value_width, dtype) * (not self.latent),
        )
        self.constants |= zip(("key_columns", "value_columns"), columns, strict=True)
        stride = ceil_div(self.context, self.page_tokens)
        pages = pages or self.slot_count * stride
        self.garbage = -1 if dtype == "int8" else torch.nan
        shape = (pages, self.kv_heads, self.page_rows, sum(columns))
        self.cache = fenced(torch.full(shape, self.garbage, dtype=self.dtype))
        self.pages = as_tensor(self.cache, pages, self.kv_heads, -1, dtype=self.dtype)
        self.header = [
            self.slot_count,
            self.context,
            stride,
            *[pages * (n == self.pool) for n in range(self.pools)],
        ]
        self.tables = torch.full((self.slot_count, self.pools, stride), NO_PAGE, dtype=torch.int32)
        self.table = self.tables[:, self.pool]
        self.free = random.Random(pages).sample(range(pages), pages)
        self.held = {}

    def take_pages(self, slots, indices):
        for slot, index in zip(slots, indices, strict=True):
            is_inside = 0 <= slot < self.slot_count and 0 <= index < self.context
            if is_inside and self.table[slot, index // self.page_tokens] == NO_PAGE:
                self.table[slot, index // self.page_tokens] = self.free.pop()

    def free_pages(self, slot, before):
        for number, page in enumerate(self.table[slot, : max(before, 0) // self.page_tokens].tolist()):
            if page != NO_PAGE:
                self.pages[page], self.table[slot, number] = self.garbage, NO_PAGE
                self.free.append(page)

    def call(self, qkv, cos, sin, slots, indices, workgroups):
        tokens = len(slots)
        self.take_pages(slots, indices)
        out, lse = unwritten(tokens, self.query_heads, self.value_width), unwritten(tokens, self.query_heads)
        given = {"qkv": qkv, "head_map": self.head_map}
        given |= {"norm_weights": torch.cat(self.norm_weights)} if self.has_norm else {}
        given |= {"slots": torch.tensor(slots), "indices": torch.tensor(indices)}
        given |= {"table": torch.cat([torch.tensor(self.header, dtype=torch.int32), self.tables.flatten()])}
        given |= {"slopes": self.slopes} if self.has_slopes else {}
        given |= {"sinks": self.sinks} if self.has_sinks else {}
        given |= {"cos": cos, "sin": sin} if self.rotary_width else {}
        buffers = {name: fenced(each) for name, each in given.items()} | {
            "cache": self.cache,
            "out": out,
            "lse": lse if self.has_lse else None,
            "partials": unwritten(partials_floats(self.query_heads, self.value_width)),
        }
        for kernel in (WRITE_CACHE, ATTEND):
            self.run(kernel, buffers, self.constants, tokens, workgroups)
        if self.is_read_twice:  # as by a later layer, which has only queries
            first, out[:] = out.copy(), 0
            buffers["qkv"] = fenced(qkv[:, : self.query_heads * self.key_width])
            self.run(ATTEND, buffers, self.constants | {"queries_only": True}, tokens, workgroups)
            assert (out == first).all()
        return as_tensor(out, tokens, self.query_heads, -1), as_tensor(lse, tokens, -1)

    def normalised(self, heads, weights):
        return functional.rms_norm(heads, weights.shape, weights, self.epsilon) if self.has_norm else heads

    def rotated(self, heads, cos, sin):
        before, turning, after = heads.tensor_split(
            [self.rotary_start, self.rotary_start + self.rotary_width], -1
        )
        if self.interleaved:
            turned = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
        else:
            turned = torch.cat(
                [-turning[..., self.rotary_width // 2 :], turning[..., : self.rotary_width // 2]], -1
            )
        return torch.cat([before, turning * cos[:, None] + turned * sin[:, None], after], -1)

    def prepared(self, heads, weights, cos, sin):
        if self.norms_last:
            return self.normalised(self.rotated(heads, cos, sin), weights)
        return self.rotated(self.normalised(heads, weights), cos, sin)

    def check(self, slots, indices, workgroups, is_only_stored=False):
        tokens = len(slots)
        query, key = (
            random_heads(tokens, heads, self.key_width) for heads in (self.query_heads, self.kv_heads)
        )
        value = random_heads(tokens, self.kv_heads, self.value_width)
        cos, sin = torch.rand(2, tokens, self.rotary_width)
        qkv = torch.cat([each.flatten(1) for each in (query, key, value)[: 3 - self.latent]], 1)
        out, lse = self.call(qkv, cos, sin, slots, indices, workgroups)

        query, key = (
            self.prepared(*each, cos, sin) for each in zip((query, key), self.norm_weights[:2], strict=True)
        )
        value = self.normalised(value, self.norm_weights[2]) if self.has_value_norm else value
        key = as_cached(key, self.dtype)
        value = key[..., : self.value_width] if self.latent else as_cached(value, self.dtype)
        for token, place in enumerate(zip(slots, indices, strict=True)):
            self.held[place] = [each[token].double()[self.head_map] for each in (key, value)]
        if is_only_stored:
            return
        # A key that is computed first may round the other way, which moves it by one step.
        is_exact = self.dtype == torch.float32 or not (self.has_norm or self.rotary_width)
        step = 1 / 127 if self.dtype == torch.int8 else torch.finfo(self.dtype).eps
        tolerance = {"rtol": 0, "atol": (5e-5 if is_exact else 4 * step) + I16_ERROR * (self.dot == Dot.I16)}
        for token, (slot, index) in enumerate(zip(slots, indices, strict=True)):
            first = max(index + 1 - self.window, 0) if self.window else 0
            first = index - index % self.window if self.chunked else first
            seen = [at for at in range(first, index + 1) if at % self.token_parts == self.token_part]
            if not seen:
                assert (
                    not out[token].any() and (lse[token] == (self.sinks if self.has_sinks else LOWEST)).all()
                )
                continue
            keys, values = (torch.stack([self.held[slot, at][part] for at in seen], 1) for part in (0, 1))
            scores = (keys @ query[token, :, :, None].double())[..., 0] * self.scale
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap if self.soft_cap else scores
            scores -= self.has_slopes * self.slopes[:, None].double() * (index - torch.tensor(seen))
            if self.has_sinks:
                scores, values = (
                    torch.cat([scores, self.sinks[:, None]], 1),
                    functional.pad(values, (0, 0, 0, 1)),
                )
            torch.testing.assert_close(
                out[token].double(), (scores.softmax(-1)[:, None] @ values)[:, 0], **tolerance
            )
            torch.testing.assert_close(lse[token].double(), scores.logsumexp(-1), **tolerance)
