import itertools
import random

import pytest
import torch
from torch.nn import functional

from kvpass.targets.kernels.abi import EMBEDDING, LINEAR, Activation, NormKind
from support.buffers import DTYPES, as_tensor, fenced, in_panels, plain_format, unwritten

ACTIVATIONS = {
    Activation.IDENTITY: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.RELU: functional.relu,
}


def packed(parts, dtype):
    return fenced(
        in_panels(parts).permute((0, 3, 2, 1) if dtype == "bf16" else (0, 3, 1, 2)).to(DTYPES[dtype])
    )


def check_linear(
    run_kernel, dtype, tokens, depth, width, workgroups, norm, activation, gated, biased, residual, scale=1
):
    x = torch.randn(tokens, depth) * scale + 0.5
    weights = [(torch.randn(width, depth) / depth**0.5).to(DTYPES[dtype]).float() for _ in range(1 + gated)]
    biases = [torch.randn(width) * biased for _ in weights]
    norm_weights, added, out = torch.randn(2, depth), torch.randn(tokens, width), unwritten(tokens, width)
    buffers = {
        "input": fenced(x),
        "norm_weights": fenced(norm_weights[: int(norm)]) if norm else None,
        "weight": packed(weights, dtype),
        "bias": fenced(in_panels(biases)) if biased else None,
        "residual": fenced(added) if residual else None,
        "out": out,
    }
    constants = {
        "depth": depth,
        "width": width,
        **plain_format(dtype, depth),
        "norm": norm,
        "epsilon": 1e-3,
    }
    constants |= {"has_bias": biased, "activation": activation, "gated": gated, "has_residual": residual}
    run_kernel(LINEAR, buffers, constants, tokens, workgroups)

    x, norm_weights = x.double(), norm_weights.double()
    if norm == NormKind.RMS:
        x = functional.rms_norm(x, [depth], norm_weights[0], 1e-3)
    elif norm == NormKind.LAYER:
        x = functional.layer_norm(x, [depth], *norm_weights, 1e-3)
    products = [x @ weight.double().T + bias for weight, bias in zip(weights, biases, strict=True)]
    expected = ACTIVATIONS[activation](products[0]) * (products[1] if gated else 1) + added * residual
    torch.testing.assert_close(as_tensor(out, tokens, width).double(), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_odd_shapes_and_every_fusion(run_kernel, dtype):
    torch.manual_seed(0)
    pick = random.Random(0).choice
    for tokens in [*range(1, 15), 25, 49, 131] * 3:
        depth, width = pick([3, 7, 16, 33, 577, 1201]), pick([1, 15, 16, 17, 32, 63, 100, 811])
        flags = [pick([False, True]) for _ in range(3)]
        fusion = pick(list(NormKind)), pick(list(Activation)), *flags
        check_linear(run_kernel, dtype, tokens, depth, width, pick([1, 2, 7, 14, 23]), *fusion)


@pytest.mark.parametrize("dtype", DTYPES)
def test_panels_side_by_side_and_full_tiles(run_kernel, dtype):
    """A few tokens read two panels at once, which may leave one over. Many take an unrolled loop."""
    torch.manual_seed(0)
    for tokens in [2, 3, 4, 5, 6, 60]:
        for width in (128, 160):
            check_linear(
                run_kernel, dtype, tokens, 640, width, 1, NormKind.RMS, Activation.IDENTITY, False, True, True
            )


@pytest.mark.parametrize("tokens", [1, 2])
def test_rows_longer_than_the_staging_area(run_kernel, tokens):
    torch.manual_seed(0)
    check_linear(
        run_kernel, "bf16", tokens, 14337, 40, 7, NormKind.RMS, Activation.IDENTITY, False, False, False
    )


@pytest.mark.parametrize("activation", Activation)
def test_activations_far_from_zero(run_kernel, activation):
    torch.manual_seed(0)
    for scale in (1e-3, 5, 200):
        check_linear(run_kernel, "f32", 30, 1, 64, 1, NormKind.NONE, activation, False, False, False, scale)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_gives_its_rows_and_zeros_for_others(run_kernel, dtype):
    torch.manual_seed(0)
    for rows, first_id, workgroups in itertools.product([1, 32, 75], [0, 40], [1, 14]):
        table, ids = torch.randn(rows, 19).to(DTYPES[dtype]).float(), torch.arange(-2, 120)
        out = unwritten(len(ids), 19)
        constants = {"depth": 19, "first_id": first_id, "rows": rows, **plain_format(dtype, 19)}
        run_kernel(
            EMBEDDING,
            {"ids": fenced(ids), "weight": packed([table], dtype), "out": out},
            constants,
            len(ids),
            workgroups,
        )
        expected = torch.zeros(len(ids), 19)
        expected[first_id + 2 : first_id + 2 + rows] = table
        assert torch.equal(as_tensor(out, len(ids), 19), expected)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_every_16_bit_weight_widens_exactly(run_kernel, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(DTYPES[dtype]).reshape(32, 2048)
    out = unwritten(32, 2048)
    constants = {"depth": 2048, "first_id": 0, "rows": 32, **plain_format(dtype, 2048)}
    run_kernel(
        EMBEDDING,
        {"ids": fenced(torch.arange(32)), "weight": packed([table], dtype), "out": out},
        constants,
        32,
        1,
    )
    torch.testing.assert_close(as_tensor(out, 32, 2048), table.float(), rtol=0, atol=0, equal_nan=True)
