"""The cache's kernels against float64, over shuffled pages that are full of NaN wherever nothing is held."""

from collections import Counter
from operator import methodcaller

import numpy as np
import pytest
import torch

from kvpass.targets.cuda import attention
from kvpass.targets.kernels.abi import WRITE_CACHE
from support.attention_layer import LOWEST, Layer
from support.cuda_kernels import run

# In place of a count of workgroups, a layer is told which kernel attends.
SPLIT, TILE, NONE = methodcaller("split"), methodcaller("tile", 4), None
FINELY_SPLIT = methodcaller("split", 1)
KERNELS = {"split": FINELY_SPLIT, "tile": TILE}
GROUPED = [0, 0, 0, 1, 1, 1]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer_of(dtype, head_map=GROUPED, backwards=0, **settings):
    def run_kernel(kernel, buffers, constants, tokens, choose):
        constants = {"queries_only": False, "most_queries": max(Counter(head_map).values())} | constants
        assert attention.takes_cache(constants)
        if kernel == WRITE_CACHE:
            run(attention.write_cache(constants), buffers, tokens)
        elif choose:
            run(choose(attention.Attention(constants)), buffers, tokens, backwards=backwards)

    return Layer(
        run_kernel, dtype, head_map, **{"key_width": 16, "value_width": 16, "context": 300} | settings
    )


def fill(layer, count, slot=0):
    layer.check([slot] * count, list(range(count)), NONE, is_only_stored=True)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(("key_width", "value_width"), [(8, 8), (40, 72), (128, 128), (256, 256)])
def test_decoding(dtype, key_width, value_width):
    layer = layer_of(dtype, [0, 0, 0], key_width=key_width, value_width=value_width)
    layer.check([0], [0], SPLIT)
    fill(layer, 140)
    layer.check([0], [140], SPLIT)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(("key_width", "value_width", "warps"), [(16, 8, 4), (48, 72, 4), (256, 256, 2)])
def test_a_prefill_and_a_later_chunk(dtype, key_width, value_width, warps):
    layer = layer_of(dtype, [0, 0, 0], key_width=key_width, value_width=value_width)
    for indices in (range(45), range(45, 70)):
        layer.check([0] * len(indices), list(indices), methodcaller("tile", warps))


@pytest.mark.parametrize("backwards", [0, 1])
def test_whichever_block_ends_last_merges_the_parts(backwards):
    layer = layer_of("f16", backwards=backwards, slot_count=2)
    fill(layer, 290)
    fill(layer, 40, slot=1)
    layer.is_read_twice = True
    layer.check([0, 1, 0], [290, 40, 291], FINELY_SPLIT)
    layer.check([0], [292], methodcaller("split", 2, 4))  # each warp then has several turns


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("head_map", [[0, 1], [0, 1, 1, 1, 1, 1, 2, 2], [0] * 37 + [1] * 2], ids=len)
def test_kv_heads_with_any_numbers_of_queries(kernel, head_map):
    layer = layer_of("f16", head_map)
    fill(layer, 35)
    layer.check([0] * 3, [35, 36, 37], KERNELS[kernel])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "settings",
    [
        {"window": 37},
        {"window": 37, "chunked": True},
        {"soft_cap": 1.5, "has_slopes": True},
        {"has_sinks": True, "has_lse": True},
        {"token_parts": 3, "token_part": 1, "has_slopes": True, "window": 100},
    ],
    ids=str,
)
def test_masks_and_scores(kernel, settings):
    layer = layer_of("f16", **settings)
    layer.check([0] * 3, [0, 1, 2], KERNELS[kernel])
    fill(layer, 145)
    if layer.window:
        layer.free_pages(0, 146 - layer.window)
    layer.check([0] * 5, list(range(145, 150)), KERNELS[kernel])


@pytest.mark.parametrize(("kernel", "dtype"), [("split", "f32"), ("tile", "f16")])
@pytest.mark.parametrize(
    "settings",
    [
        {"rotary_width": 16},
        {"rotary_start": 4, "rotary_width": 6, "interleaved": True, "has_norm": True},
        {"rotary_width": 8, "has_norm": True, "norms_last": True, "has_value_norm": True},
    ],
    ids=str,
)
def test_norms_and_rotation(kernel, dtype, settings):
    layer_of(dtype, **settings).check([0] * 5, list(range(5)), KERNELS[kernel])


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_batch_of_prompts_and_single_tokens(kernel):
    layer = layer_of("f16", [0, 0], slot_count=4)
    fill(layer, 70, slot=1)
    fill(layer, 9, slot=2)
    layer.check([1, *[0] * 37, 2, 3, 3], [70, *range(37), 9, 0, 1], KERNELS[kernel])


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_token_outside_the_table_writes_nothing_and_gets_zeros(kernel):
    layer = layer_of("f16", context=64)
    slots, indices = [0, 0, 0, 1, -1, 2**32, 0], [-1, 0, 64, 0, 0, 0, 2**32]
    out, lse = layer.call(torch.randn(7, 160), None, None, slots, indices, KERNELS[kernel])
    outside = [0, 2, 3, 4, 5, 6]
    assert (
        not out[outside].any() and (lse[outside] == LOWEST).all() and out[1].isfinite().all() and out[1].any()
    )
    assert layer.pages.isfinite().sum() == 2 * 32


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("column", [96, 128], ids=["key", "value"])
def test_an_overflow_spoils_its_own_sequence_and_no_other(kernel, column):
    qkv = torch.randn(4, 160)
    qkv[1, column] = 65520
    out, _ = layer_of("f16", slot_count=2).call(qkv, None, None, [0, 0, 1, 1], [0, 1, 0, 1], KERNELS[kernel])
    assert out[1].isnan().any() and out[2:].isfinite().all()


def test_queries_beyond_the_range_of_f16():
    qkv = torch.randn(20, 160)
    outs = []
    for size in (1, 2.0**40):
        scaled = qkv * torch.tensor([size] * 96 + [1] * 64)
        outs.append(layer_of("f16", scale=0.25 / size).call(scaled, None, None, [0] * 20, range(20), TILE)[0])
    np.testing.assert_array_equal(*outs)
