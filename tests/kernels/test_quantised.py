import itertools
import random

import pytest
import torch

from kvpass.exporter.projections import Weights
from kvpass.exporter.rounding import round_input
from kvpass.quantisation.packing import arrange, pack
from kvpass.quantisation.tensor import POWERS_OF_TWO, Scheme, plain, quantised_matrix
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.kernels.abi import (
    EMBEDDING,
    EXPERT_LINEAR,
    INT8_GROUP,
    LINEAR,
    Activation,
    Dot,
    NormKind,
)
from kvpass.targets.kernels.packing import format_of
from support.buffers import DTYPES, as_tensor, fenced, unwritten

FP8_NUMBERS = torch.tensor([code for code in range(-128, 128) if code & 0x7F != 0x7F], dtype=torch.int8)
CODES = ["int4", "int8", "fp8", "fp4"]
UNFUSED = {"norm": NormKind.NONE, "epsilon": 0.0}
UNFUSED |= {"activation": Activation.IDENTITY, "gated": False}


def random_matrices(codes, count, width, depth, dot=Dot.F32):
    """With groups of any size that start anywhere, as sharding leaves them, and perhaps in any order."""
    size, is_shuffled, has_zeros = (
        random.choice([32, 64, 96, 256] if dot >= Dot.I8 else [8, 20, 32, 128, 700]),
        *random.choices([False, True], k=2),
    )
    is_float = codes.startswith("fp")
    scale_dtype = random.choice([*DTYPES.values(), *[POWERS_OF_TWO] * 2 * is_float])
    scheme = Scheme(codes, scale_dtype, has_zeros and not is_float)
    rows, limit, made = width + -width % 32, 8 if codes.endswith("4") else 128, []
    for number in range(count):
        groups = (torch.arange(depth) + random.choice([0, 0, size // 2]) * (dot < Dot.I8)) // size
        shape = (rows, int(groups.max()) + 1)
        parts = {
            "codes": FP8_NUMBERS[torch.randint(len(FP8_NUMBERS), (rows, depth))]
            if codes == "fp8"
            else torch.randint(-limit, limit, (rows, depth), dtype=torch.int8) + 8 * (codes == "fp4"),
            "scales": (torch.randn(shape) / limit).to(scheme.scale_dtype),
            "zeros": torch.randint(-128, 128, shape, dtype=torch.int8),
        }
        groups = groups[torch.randperm(depth)] if is_shuffled else groups
        made.append(quantised_matrix(str(number), (rows, depth), scheme, parts.__getitem__, groups))
    return torch.stack(made)


def packed(matrices, dot=Dot.F32):
    arrangement = arrange(matrices)
    assert dot < Dot.I8 or arrangement.layout.group % INT8_GROUP == 0
    return fenced(pack(matrices, arrangement)), format_of(arrangement.layout, dot)


def dots_of(run_kernel, codes):
    """All that this instruction set has for them, the fastest last."""
    choices = Arithmetic(), run_kernel.arithmetic.without_int8(), run_kernel.arithmetic
    return sorted({run_kernel.target.dot_for(each.for_codes(codes), codes) for each in choices})


def random_inputs(tokens, depth, dot):
    """For int8, they are whole units, and the largest of any group is 127: rounding changes nothing."""
    if dot != Dot.I8:
        return torch.randn(tokens, depth) + 0.5
    whole = torch.randint(-127, 128, (tokens, depth))
    return whole.where(torch.rand(tokens, depth) < 0.4, 127 * whole.sign()) * torch.rand(tokens, 1) / 64


def assert_product(out, x, weight, dot):
    """Rounding to 16 bits moves an input by at most 2^-16 of its row's largest."""
    x, weight = x.double(), weight.double()
    allowed = (x.abs().amax(-1, keepdim=True) * 2**-16 * (dot == Dot.I16) + 1e-6 * x.abs()) @ weight.abs().T
    if dot == Dot.I8_SCALED:  # six deviations, if every step were that of four of the largest inputs
        allowed += 6 * x.abs().amax(-1, keepdim=True) * 4 / 126 / 12**0.5 * weight.norm(dim=-1)
    assert ((out - x @ weight.T).abs() <= allowed + 1e-5).all()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


def projected(run_kernel, x, matrices, width, dot):
    (weight, described), out = packed(matrices, dot), unwritten(len(x), width)
    constants = UNFUSED | described | {"depth": x.shape[1], "width": width}
    run_kernel(
        LINEAR,
        {"input": fenced(x), "weight": weight, "out": out},
        constants,
        len(x),
        random.choice([1, 7, 14]),
    )
    return as_tensor(out, len(x), width)


def uniform_matrix(codes, code, zero=None):
    parts = {"codes": torch.full((32, 512), code, dtype=torch.int8), "scales": torch.ones(32, 1)}
    parts["zeros"] = torch.full((32, 1), zero or 0, dtype=torch.int8)
    scheme, groups = Scheme(codes, torch.float32, zero is not None), torch.zeros(512, dtype=torch.int64)
    return quantised_matrix("", (32, 512), scheme, parts.__getitem__, groups)[None]


@pytest.mark.parametrize("codes", CODES)
def test_odd_shapes_groups_and_orders(run_kernel, codes):
    for dot, tokens in itertools.product(dots_of(run_kernel, codes), [1] * 8 + [*range(2, 15), 25, 49, 131]):
        depth = random.choice([768, 1536 - 3] if dot >= Dot.I8 else [17, 96, 577, 1201])
        width = random.choice([1, 32, 63, 260])
        matrices, x = random_matrices(codes, 1, width, depth, dot), random_inputs(tokens, depth, dot)
        assert_product(projected(run_kernel, x, matrices, width, dot), x, plain(matrices)[0, :width], dot)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("codes", ["int4", "int8"])
def test_each_group_of_inputs_has_its_own_unit(run_kernel, codes, tokens):
    dot = max(set(dots_of(run_kernel, codes)) - {Dot.I8_SCALED})
    parts = {"codes": torch.randint(-8, 8, (32, 8448), dtype=torch.int8), "scales": torch.rand(32, 132)}
    scheme, groups = Scheme(codes, torch.float32, False), torch.arange(8448) // 64
    matrices = quantised_matrix("", (32, 8448), scheme, parts.__getitem__, groups)[None]
    x = torch.randn(tokens, 264, INT8_GROUP) * 10 ** torch.randn(tokens, 264, 1)
    units = x.abs().amax(-1, keepdim=True) / 127
    whole = (x / units).round()
    # Well away from ties, and the largest as it was.
    x = (whole + (torch.rand(x.shape) - 0.5) * 0.9 * (whole.abs() < 127)) * units
    rounded = whole * units if dot == Dot.I8 else x
    assert_product(
        projected(run_kernel, x.flatten(1), matrices, 32, dot), rounded.flatten(1), plain(matrices)[0], dot
    )


@pytest.mark.parametrize("tails", [0, 1])
def test_int8_inputs_lose_about_what_groups_of_32_do(run_kernel, tails):
    """Scaled in fours, they lose a third more on a normal distribution, and less where it has outliers."""
    parts = {"codes": torch.randint(-128, 128, (64, 1024), dtype=torch.int8), "scales": torch.rand(64, 16)}
    scheme, groups = Scheme("int8", torch.float32, False), torch.arange(1024) // 64
    matrices = quantised_matrix("", (64, 1024), scheme, parts.__getitem__, groups)[None]
    x = torch.randn(50, 32, INT8_GROUP) * (tails * torch.randn(50, 32, INT8_GROUP)).exp()
    units, weight = x.abs().amax(-1, keepdim=True) / 127, plain(matrices)[0].double()
    usual = (((x / units).round() * units - x).flatten(1).double() @ weight.T).square().mean()
    x, dot = x.flatten(1), dots_of(run_kernel, "int8")[-1]
    loss = (projected(run_kernel, x, matrices, 64, dot) - x.double() @ weight.T).square().mean()
    assert loss < usual * (1.05 if tails else 1.4)
    simulated = round_input(
        x, Weights("int8", 64, scales_fours=dot == Dot.I8_SCALED), run_kernel.arithmetic.int8
    )
    expected = ((simulated - x).double() @ weight.T).square().mean()
    assert float(loss) == pytest.approx(float(expected), rel=0.15, abs=0.01)


@pytest.mark.parametrize("value", [1.0, -3e20, 1e-20, 0.0, torch.nan, torch.inf])
@pytest.mark.parametrize(
    "extreme",
    [
        ("int8", -128),
        ("int8", 127),
        ("int4", 7),
        ("int8", -128, 127),
        ("int4", -8, 127),
        ("fp4", 7),
        ("fp4", 15),
    ],
    ids=str,
)
def test_whole_groups_of_the_largest_codes_do_not_overflow(run_kernel, extreme, value):
    matrices = uniform_matrix(*extreme)
    for dot, tokens in itertools.product(dots_of(run_kernel, extreme[0]), [1, 2]):
        x = torch.full((tokens, 512), value)
        out = projected(run_kernel, x, matrices, 32, dot)
        if x.isfinite().all():
            step = 1 / 31 if dot == Dot.I8_SCALED else 0  # four equal inputs share 126 units
            torch.testing.assert_close(out, x @ plain(matrices)[0].T, rtol=1e-4 + step / 2, atol=0)
        else:
            assert not out.isfinite().any()


@pytest.mark.parametrize("codes", CODES)
def test_each_expert_has_groups_of_its_own(run_kernel, codes):
    for dot, tokens in itertools.product(dots_of(run_kernel, codes), (1, 5, 40)):
        depth = 768 if dot >= Dot.I8 else 100
        matrices, experts = random_matrices(codes, 3, 40, depth, dot), torch.randint(3, (tokens, 2))
        (weight, described), x = packed(matrices, dot), random_inputs(tokens, depth, dot)
        buffers = {
            "input": fenced(x),
            "experts": fenced(experts),
            "weight": weight,
            "out": unwritten(tokens, 2, 40),
        }
        constants = {"depth": depth, "width": 40, "matrices": 3, "choices": 2, "input_rows": 1}
        run_kernel(EXPERT_LINEAR, buffers, UNFUSED | described | constants, tokens, 7)
        for expert, matrix in enumerate(plain(matrices)):
            chosen = (experts == expert).nonzero(as_tuple=True)
            assert_product(as_tensor(buffers["out"], tokens, 2, 40)[chosen], x[chosen[0]], matrix[:40], dot)


@pytest.mark.parametrize("codes", CODES * 2)
def test_embedding_gives_exactly_the_dequantised_rows(run_kernel, codes):
    matrices, out = random_matrices(codes, 1, 75, 90), unwritten(75, 90)
    weight, described = packed(matrices)
    buffers = {"ids": fenced(torch.arange(75)), "weight": weight, "out": out}
    run_kernel(EMBEDDING, buffers, described | {"depth": 90, "first_id": 0, "rows": 75}, 75, 7)
    assert torch.equal(as_tensor(out, 75, 90), plain(matrices)[0, :75])
