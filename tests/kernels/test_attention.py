import random

import pytest
import torch
from torch.nn import functional

from kvpass.cache_spec import ceil_div
from kvpass.targets.kernels.abi import (
    CACHE_ELEMENTS,
    DOTS,
    MAX_HEAD_WIDTH,
    Dot,
)
from support.attention_layer import Layer
from support.buffers import DTYPES


@pytest.mark.parametrize("dtype", CACHE_ELEMENTS)
def test_prefill_chunks_and_batched_decode_on_odd_shapes(run_kernel, dtype):
    torch.manual_seed(0)
    pick = random.Random(0).choice
    for _ in range(16):
        key_width, parts, context = pick([2, 6, 24, 64, 80]), pick([1, 1, 2, 3]), pick([9, 32, 45, 171])
        latent = pick([False, False, True])
        layer = Layer(
            run_kernel,
            dtype,
            pick([[0], [0, 1, 2], [0, 0, 0, 1, 1], [0, 1, 1, 1, 2], [0] * 13]),
            key_width=key_width,
            value_width=pick([key_width, 1, key_width - 1] if latent else [key_width, 1, 33, 96]),
            latent=latent,
            has_slopes=pick([False, True]),
            has_sinks=pick([False, True]),
            has_norm=pick([False, True]),
            rotary_width=pick([0, 2, key_width]),
            slot_count=2,
            context=context,
            token_part=pick(range(parts)),
            token_parts=parts,
            window=pick([0, 0, 1, 5, 37]),
            soft_cap=pick([0.0, 0.0, 2.0, 50.0]),
        )
        layer.check([1] * 3 + [0] * 2, [0, 1, 2, 0, 1], pick([1, 14]))
        layer.check([1] * (context - 5), list(range(3, context - 2)), pick([1, 3, 14]))
        layer.check([0, 1], [2, context - 2], 14)
        layer.check([1], [context - 1], 14)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("norms", ["", "has_norm", "has_norm norms_last", "has_norm has_value_norm"])
def test_every_form_of_rope_and_of_norms(run_kernel, interleaved, norms):
    torch.manual_seed(0)
    for width, start, rotated in [(2, 0, 2), (64, 0, 64), (45, 7, 38), (80, 16, 22)]:
        rope = {"rotary_start": start, "rotary_width": rotated, "interleaved": interleaved}
        flags = dict.fromkeys(norms.split(), True)
        layer = Layer(run_kernel, "f32", [0, 0, 1], key_width=width, value_width=19, **rope, **flags)
        layer.check([0] * 5, list(range(5)), 3)
        layer.check([0], [5], 3)


@pytest.mark.parametrize("dtype", ["f32", "f16", "int8"])
def test_a_window_reuses_the_pages_that_it_has_left(run_kernel, dtype):
    torch.manual_seed(0)
    pick = random.Random(0).choice
    for _ in range(10):
        window, slack, parts = pick([1, 7, 48, 150]), pick([0, 16, 40]), pick([1, 1, 2, 3])
        flags = {name: pick([False, True]) for name in ("latent", "has_slopes", "chunked")}
        shares = {
            "context": 1000,
            "pages": ceil_div(window + slack, 64) + 1,
            "token_part": pick(range(parts)),
            "token_parts": parts,
        }
        layer, length = Layer(run_kernel, dtype, [0, 0, 1], window=window, **flags, **shares), 0
        while length < 2.5 * max(window + slack, 64):
            count = pick([1, slack + 1, slack // 2 + 1])
            layer.free_pages(0, length - length % window if layer.chunked else length + 1 - window)
            layer.check([0] * count, list(range(length, length + count)), 7)
            length += count


@pytest.mark.parametrize("dtype", ["f32", "int8"])
def test_one_token_divides_its_keys(run_kernel, dtype):
    torch.manual_seed(0)
    pick = random.Random(0).choice
    for window, parts, heads in [(0, 1, [0] * 13), (0, 2, [0, 0, 1]), (290, 1, [0, 1]), (700, 2, [0])]:
        flags = {name: pick([False, True]) for name in ("latent", "has_slopes", "has_sinks")}
        flags["is_read_twice"] = True
        shares = {
            "context": 1200,
            "token_part": parts - 1,
            "token_parts": parts,
        }
        layer, length = Layer(run_kernel, dtype, heads, window=window, **flags, **shares), 0
        for end in (255, 256, 300, 607, 1199):
            for start in range(length, end, 16):
                layer.check(
                    [0] * min(16, end - start),
                    list(range(start, min(start + 16, end))),
                    1,
                    is_only_stored=True,
                )
            layer.free_pages(0, window and end + 1 - window)
            layer.check([0], [end], pick([1, 5, 14]))
            length = end + 1


@pytest.mark.parametrize("dtype", ["f32", "int8"])
def test_a_few_tokens_divide_their_keys(run_kernel, dtype):
    """Sequences that decode together, and drafts."""
    torch.manual_seed(0)
    pick = random.Random(0).choice
    for window, heads in [(0, [0] * 13), (0, [0, 0, 1]), (290, [0, 1])]:
        flags = {name: pick([False, True]) for name in ("latent", "has_slopes", "has_sinks")}
        layer = Layer(run_kernel, dtype, heads, window=window, slot_count=3, context=1100, **flags)
        for slot, length in enumerate([1030, 9, 380]):
            layer.check([slot] * length, list(range(length)), 1, is_only_stored=True)
        layer.check([0, 2], [1030, 380], 14)
        layer.check([2] * 4 + [1] + [0] * 3, [*range(381, 385), 9, *range(1031, 1034)], 5)
        layer.check([0] * 30 + [2] * 2, [*range(1034, 1064), 385, 386], 14)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_long_calls_in_the_fastest_product(run_kernel, dtype):
    torch.manual_seed(0)
    pick = random.Random(dtype).choice
    for tokens, widths, window, parts in [
        (48, (128, 128), 0, 1),
        (131, (32, 96), 0, 2),
        (390, (64, 64), 5, 1),
        (201, (96, 32), 150, 1),
        (60, (40, 32), 0, 1),
    ]:
        settings = {name: pick([False, True]) for name in ("has_slopes", "has_sinks")}
        settings |= {"key_width": widths[0], "value_width": widths[1], "scale": widths[0] ** -0.5}
        settings |= {"token_part": parts - 1, "token_parts": parts, "soft_cap": pick([0.0, 0.0, 2.0])}
        settings |= {"slot_count": 2, "window": window, "context": 2 * tokens}
        heads, dot = pick([[0, 1], [0, 0, 0, 1], [0] * 5]), DOTS[run_kernel.arithmetic.attention]
        layer = Layer(run_kernel, dtype, heads, dot=dot, **settings)
        layer.check([0] * tokens, list(range(tokens)), pick([1, 3, 14]))
        layer.free_pages(0, window and tokens + 1 - window)
        more = tokens - 19
        layer.check([1] * 19 + [0] * more, [*range(19), *range(tokens, tokens + more)], pick([1, 3, 14]))


def test_int16_is_used_and_keeps_faint_weights_beside_a_sink(run_kernel):
    """Each of the later keys weighs a millionth of the first, whose value is 0."""
    torch.manual_seed(0)
    dot, qkv, outputs = DOTS[run_kernel.arithmetic.attention], torch.zeros(400, 96), []
    qkv[:, 0], qkv[0, 32], qkv[1:, 64:] = 1, 14, torch.rand(399, 32)
    for each in (Dot.F32, dot):
        layer = Layer(run_kernel, "f16", [0], key_width=32, value_width=32, context=400, scale=1.0, dot=each)
        outputs.append(layer.call(qkv, None, None, [0] * 400, list(range(400)), 3)[0])
    later = [each[383] - each[127] for each in outputs]  # what the spans without the sink add
    torch.testing.assert_close(*later, rtol=2e-3, atol=0)
    assert torch.equal(*outputs) == (dot == Dot.F32)


@pytest.mark.parametrize("column", [32, 64])
def test_an_overflow_spoils_a_long_call_in_the_fastest_product(run_kernel, column):
    dot, qkv = DOTS[run_kernel.arithmetic.attention], torch.rand(100, 96)
    layer = Layer(run_kernel, "f16", [0], key_width=32, value_width=32, context=100, dot=dot)
    qkv[1, column] = -1e5
    out, _ = layer.call(qkv, None, None, [0] * 100, list(range(100)), 3)
    assert out[1:, 0, 0].isnan().all()


@pytest.mark.parametrize("dtype", ["f32", "f16", "int8"])
def test_long_calls_whose_tiles_share_spans(run_kernel, dtype):
    torch.manual_seed(0)
    pick = random.Random(dtype).choice
    for tokens, key_width, window, parts in [
        (260, 8, 0, 1),
        (401, 160, 0, 2),
        (530, 64, 5, 1),
        (530, 24, 270, 1),
    ]:
        flags = {name: pick([False, True]) for name in ("latent", "has_slopes", "has_sinks")}
        layer = Layer(
            run_kernel,
            dtype,
            pick([[0, 1], [0, 0, 0, 1], [0] * 5]),
            key_width=key_width,
            value_width=key_width - 1,
            slot_count=2,
            window=window,
            context=2 * tokens,
            token_part=parts - 1,
            token_parts=parts,
            **flags,
        )
        layer.check([0] * tokens, list(range(tokens)), 1, is_only_stored=True)
        layer.free_pages(0, window and tokens + 1 - window)
        more = tokens - 19
        layer.check([1] * 19 + [0] * more, [*range(19), *range(tokens, tokens + more)], pick([1, 3, 14]))


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("dtype", CACHE_ELEMENTS)
def test_rows_outside_the_window_need_never_be_written(run_kernel, dtype, latent):
    torch.manual_seed(0)
    for window, first, parts in [(5, 3, 1), (40, 83, 1), (21, 127, 2), (300, 45, 1)]:
        settings = {"context": 800, "window": window, "latent": latent, "token_parts": parts}
        layer, ends = Layer(run_kernel, dtype, [0, 0, 1], **settings), [first + window, first + window + 350]
        for end in ends:
            layer.check([0] * (window - 1), list(range(end + 1 - window, end)), 3, is_only_stored=True)
            layer.check([0], [end], 5)
            layer.check([0] * 3, [end, end + 1, end + 2], 5)
        layer.check([0, 0], ends, 1)


@pytest.mark.parametrize("dtype", ["f32", "int8"])
def test_slots_may_share_pages(run_kernel, dtype):
    torch.manual_seed(0)
    layer = Layer(run_kernel, dtype, [0, 0, 1], slot_count=2, context=150, pages=4)
    layer.check([0] * 128, list(range(128)), 3, is_only_stored=True)
    layer.table[1] = layer.table[0]
    layer.held |= {(1, index): each for (_, index), each in layer.held.items()}
    layer.check([0] * 9 + [1] * 9, [*range(128, 137)] * 2, 3)
    layer.check([1, 0], [137, 137], 3)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("dtype", CACHE_ELEMENTS)
def test_a_page_outside_the_pool_touches_nothing(run_kernel, dtype, latent):
    torch.manual_seed(0)
    layer = Layer(run_kernel, dtype, [0, 0, 1], value_width=7, latent=latent, context=320, pages=2)
    qkv = torch.randn(320, 40 if latent else 54)
    layer.call(qkv[:128], None, None, [0] * 128, list(range(128)), 3)
    before = layer.cache.copy()
    outside = torch.tensor([2, 3, -2, 2**31 - 1, -(2**31)])
    for indices in (list(range(320)), [319]):
        outputs = []
        for table in (outside, outside.flip(0)):
            layer.table[0] = table
            outputs.append(layer.call(qkv[indices], None, None, [0] * len(indices), indices, 3)[0])
        assert (layer.cache == before).all()
        assert outputs[0].isfinite().all() and outputs[0].equal(outputs[1])


def test_the_widest_head(run_kernel):
    torch.manual_seed(0)
    layer = Layer(
        run_kernel, "f32", [0] * 12, key_width=MAX_HEAD_WIDTH, value_width=MAX_HEAD_WIDTH, scale=0.04
    )
    layer.check([0] * 40, list(range(40)), 7)


def test_tokens_outside_the_cache_touch_nothing(run_kernel):
    layer = Layer(run_kernel, "f16", [0, 0])
    before = layer.cache.copy()
    out, _ = layer.call(torch.ones(5, 32), None, None, [0, 0, 1, -1, 2**40], [40, -1, 0, 0, 2**62], 1)
    assert not out.any()
    assert (layer.cache == before).all()


def test_a_long_call_may_start_and_end_outside_the_cache(run_kernel):
    torch.manual_seed(0)
    qkv, whole, inside = torch.randn(530, 32), *(Layer(run_kernel, "f16", [0, 0], context=500) for _ in "ab")
    out, _ = whole.call(qkv, None, None, [0] * 530, list(range(-7, 523)), 3)
    expected, _ = inside.call(qkv[7:507], None, None, [0] * 500, list(range(500)), 3)
    torch.testing.assert_close(out, functional.pad(expected, (0, 0, 0, 0, 7, 23)), rtol=0, atol=5e-6)
    assert (whole.cache == inside.cache).all()


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_values_round_to_nearest_even_and_an_overflow_to_nan(run_kernel, dtype):
    exact = torch.arange(2**15 - 1, dtype=torch.int16).view(DTYPES[dtype]).float()
    ties = exact[:-1] / 2 + exact[1:] / 2
    values = torch.cat(
        [exact, -ties, ties.nextafter(torch.tensor(0.0)), ties.nextafter(torch.tensor(torch.inf))]
    )
    values = torch.cat([values, torch.tensor([65519.9, 65520.0, 1e5, 3e38, 3.4e38, 1e-30])])
    values = functional.pad(values, (0, -len(values) % 32)).reshape(-1, 32)
    tokens = len(values)
    layer = Layer(run_kernel, dtype, [0], key_width=2, value_width=32, context=tokens, window=1)
    layer.call(functional.pad(values, (4, 0)), None, None, [0] * tokens, list(range(tokens)), 1)
    stored = layer.pages[layer.table[0].long(), 0, 2 * layer.page_rows :].flatten()[: values.numel()]
    expected = values.to(DTYPES[dtype]).flatten().nan_to_num(torch.nan, torch.nan, torch.nan)
    torch.testing.assert_close(stored, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("soft_cap", [0.0, 3.0])
@pytest.mark.parametrize(
    ("dtype", "key"), [("f16", -1e5), ("bf16", -3.4e38), ("f32", -torch.inf), ("int8", -torch.inf)]
)
def test_a_key_that_overflows_spoils_whatever_sees_it(run_kernel, dtype, key, soft_cap):
    """As an infinity, its score would be -inf, or the cap."""
    layer, qkv = (
        Layer(run_kernel, dtype, [0], key_width=8, value_width=8, soft_cap=soft_cap),
        torch.rand(3, 24),
    )
    qkv[1, 8] = key
    out, _ = layer.call(qkv, None, None, [0] * 3, [0, 1, 2], 1)
    assert out[1:].isnan().all()
