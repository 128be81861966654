import itertools
import random

import pytest
import torch
from torch.nn import functional

from kvpass.targets.kernels.abi import CHUNK_ROWS, DOTS, EMBEDDING, LINEAR, Activation, Dot, NormKind
from support.buffers import LAYOUTS, as_tensor, fenced, in_panels, packed_floats, unwritten

DEVIATIONS = {Dot.F32: 1e-6, Dot.I16: 3e-4, Dot.BF16: 3e-3}
ACTIVATIONS = {
    Activation.IDENTITY: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.RELU: functional.relu,
}


def check_linear(
    run_kernel, dtype, tokens, depth, width, workgroups, norm, activation, gated, biased, residual, scale=1
):
    x = torch.randn(tokens, depth) * scale + 0.5
    weights = [(torch.randn(width, depth) / depth**0.5).to(LAYOUTS[dtype]).float() for _ in range(1 + gated)]
    biases = [torch.randn(width) * biased for _ in weights]
    norm_weights, added, out = torch.randn(2, depth), torch.randn(tokens, width), unwritten(tokens, width)
    weight, described = packed_floats([weights], dtype)
    buffers = {
        "input": fenced(x),
        "norm_weights": fenced(norm_weights[: int(norm)]) if norm else None,
        "weight": weight,
        "bias": fenced(in_panels(biases)) if biased else None,
        "residual": fenced(added) if residual else None,
        "out": out,
    }
    constants = {
        "depth": depth,
        "width": width,
        **described,
        "norm": norm,
        "epsilon": 1e-3,
    }
    constants |= {"activation": activation, "gated": gated}
    run_kernel(LINEAR, buffers, constants, tokens, workgroups)

    x, norm_weights = x.double(), norm_weights.double()
    if norm == NormKind.RMS:
        x = functional.rms_norm(x, [depth], norm_weights[0], 1e-3)
    elif norm == NormKind.LAYER:
        x = functional.layer_norm(x, [depth], *norm_weights, 1e-3)
    products = [x @ weight.double().T + bias for weight, bias in zip(weights, biases, strict=True)]
    expected = ACTIVATIONS[activation](products[0]) * (products[1] if gated else 1) + added * residual
    torch.testing.assert_close(as_tensor(out, tokens, width).double(), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", LAYOUTS)
def test_odd_shapes_and_every_fusion(run_kernel, dtype):
    torch.manual_seed(0)
    pick = random.Random(0).choice
    for tokens in [*range(1, 15), 25, 49, 131] * 2 + [193, 400]:
        depth, width = pick([3, 7, 16, 33, 577, 1201]), pick([1, 15, 16, 17, 32, 63, 100, 811])
        flags = [pick([False, True]) for _ in range(3)]
        fusion = pick(list(NormKind)), pick(list(Activation)), *flags
        check_linear(run_kernel, dtype, tokens, depth, width, pick([1, 2, 7, 14, 23]), *fusion)


@pytest.mark.parametrize("dtype", ["bf16", "bf12"])
@pytest.mark.parametrize("tokens", [1, 2])
def test_rows_longer_than_a_packed_section(run_kernel, tokens, dtype):
    torch.manual_seed(0)
    check_linear(
        run_kernel, dtype, tokens, 14337, 40, 7, NormKind.RMS, Activation.IDENTITY, False, False, False
    )


@pytest.mark.parametrize("activation", Activation)
def test_activations_far_from_zero(run_kernel, activation):
    torch.manual_seed(0)
    for scale in (1e-3, 5, 200):
        check_linear(run_kernel, "f32", 30, 1, 64, 1, NormKind.NONE, activation, False, False, False, scale)


@pytest.mark.parametrize("dtype", LAYOUTS)
def test_embedding_gives_its_rows_and_zeros_for_others(run_kernel, dtype):
    torch.manual_seed(0)
    for rows, first_id, workgroups in itertools.product([1, 32, 75], [0, 40], [1, 14]):
        table, ids = torch.randn(rows, 19).to(LAYOUTS[dtype]).float(), torch.arange(-2, 120)
        out = unwritten(len(ids), 19)
        weight, described = packed_floats([[table]], dtype)
        constants = {"depth": 19, "first_id": first_id, "rows": rows, **described}
        run_kernel(
            EMBEDDING,
            {"ids": fenced(ids), "weight": weight, "out": out},
            constants,
            len(ids),
            workgroups,
        )
        expected = torch.zeros(len(ids), 19)
        expected[first_id + 2 : first_id + 2 + rows] = table
        assert torch.equal(as_tensor(out, len(ids), 19), expected)


def looked_up(run_kernel, table, layout):
    (rows, depth), (weight, described) = table.shape, packed_floats([[table]], layout)
    buffers = {"ids": fenced(torch.arange(rows)), "weight": weight, "out": unwritten(rows, depth)}
    run_kernel(EMBEDDING, buffers, {"depth": depth, "first_id": 0, "rows": rows, **described}, rows, 1)
    return as_tensor(buffers["out"], rows, depth)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_every_16_bit_weight_widens_exactly(run_kernel, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(LAYOUTS[dtype]).reshape(32, 2048)
    found = looked_up(run_kernel, table, dtype)
    torch.testing.assert_close(found, table.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shuffled", [False, True])
def test_12_bits_keep_every_bit_of_every_finite_weight(run_kernel, shuffled):
    """In order, neighbours are alike. Shuffled, nearly all are exceptions."""
    torch.manual_seed(0)
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    table = table[table.isfinite()]
    table = (table[torch.randperm(len(table))] if shuffled else table).reshape(60, -1)
    assert torch.equal(
        looked_up(run_kernel, table, "bf12").view(torch.int32), table.float().view(torch.int32)
    )


def projected(run_kernel, x, weight, layout, dot):
    (tokens, depth), (packed, described) = x.shape, packed_floats([[weight]], layout, dot)
    buffers = {"input": fenced(x), "weight": packed, "out": unwritten(tokens, len(weight))}
    constants = {"depth": depth, "width": len(weight), "norm": NormKind.NONE, "epsilon": 0.0, **described}
    run_kernel(LINEAR, buffers, constants | {"activation": Activation.IDENTITY, "gated": False}, tokens, 7)
    return as_tensor(buffers["out"], tokens, len(weight))


@pytest.mark.parametrize("tokens", [1, 3])
def test_exceptions_count_in_f32(run_kernel, tokens):
    """Each group's one large weight meets a zero, so the exceptions are all that is left."""
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, 36 * CHUNK_ROWS), torch.randn(70, 36 * CHUNK_ROWS).bfloat16()
    x[:, ::CHUNK_ROWS], weight[:, ::CHUNK_ROWS] = 0, 2.0**20
    found = projected(run_kernel, x, weight, "bf12", Dot.F32)
    torch.testing.assert_close(found.double(), x.double() @ weight.double().T, rtol=0, atol=2e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_fastest_product_errs_by_its_units_alone(run_kernel, layout):
    """The error of a sum is random, and in proportion to its terms' norm."""
    torch.manual_seed(0)
    pick, dot = random.Random(0).choice, DOTS[run_kernel.arithmetic.floats]
    for tokens in [*range(1, 15), 49, 200]:
        depth, width = pick([64, 255, 577, 1201]), pick([17, 64, 100])
        x = torch.randn(tokens, depth) * 10 ** (8 * torch.rand(tokens, 1) - 4)
        weight = (torch.randn(width, depth) * 10 ** (3 * torch.rand(width, 1) - 2)).to(LAYOUTS[layout])
        errors = projected(run_kernel, x, weight, layout, dot) - x.double() @ weight.double().T
        errors /= x.norm(dim=1)[:, None] * weight.float().norm(dim=1) / depth**0.5
        assert errors.square().mean().sqrt() < DEVIATIONS[dot if tokens > 1 else Dot.F32]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [1.0, -3e20, 1e-20, 0.0, torch.nan, torch.inf])
def test_inputs_that_are_parallel_to_the_weights_do_not_overflow(run_kernel, layout, value):
    """Those give the largest sums that two norms allow, however few elements make up the norms."""
    weight = torch.linspace(1, 2, 64)[:, None].to(LAYOUTS[layout]).repeat(1, 512)
    for kept in (1, 2, 5, 512):
        own = weight * (torch.arange(512) < kept)
        x = torch.full((2, 512), value).where(torch.arange(512) < kept, 0)
        found = projected(run_kernel, x, own, layout, dot := DOTS[run_kernel.arithmetic.floats])
        if x.isfinite().all():
            torch.testing.assert_close(
                found, x @ own.float().T, rtol=2**-7 if dot == Dot.BF16 else 5e-4, atol=0
            )
        else:
            assert not found.isfinite().any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_column(run_kernel, value):
    weight = torch.ones(32, 300)
    weight[5, 7] = value
    found = projected(run_kernel, torch.ones(2, 300), weight, "f16", DOTS[run_kernel.arithmetic.floats])
    assert torch.equal(found.isfinite(), (torch.arange(32) != 5).expand(2, -1))
