import random

import pytest
import torch

from kvpass.artifact.host import host_cpu_features
from kvpass.ir.packing import arrange, pack
from kvpass.ir.quantised import Scheme, plain, quantised_matrix
from kvpass.targets.kernels.abi import EMBEDDING, EXPERT_LINEAR, LINEAR, Activation, NormKind, Products
from kvpass.targets.kernels.packing import format_of
from support.buffers import DTYPES, as_tensor, fenced, unwritten

FP8_NUMBERS = torch.tensor([code for code in range(-128, 128) if code & 0x7F != 0x7F], dtype=torch.int8)
UNFUSED = {"norm": NormKind.NONE, "epsilon": 0.0, "has_bias": False, "has_residual": False}
UNFUSED |= {"activation": Activation.IDENTITY, "gated": False}


def random_matrices(codes, count, width, depth):
    """With groups of any size that start anywhere, as sharding leaves them, and perhaps in any order."""
    size, is_shuffled, has_zeros = random.choice([8, 20, 32, 128, 700]), *random.choices([False, True], k=2)
    scheme = Scheme(codes, random.choice(list(DTYPES.values())), has_zeros and codes != "fp8")
    rows, limit, made = width + -width % 32, 8 if codes == "int4" else 128, []
    for number in range(count):
        groups = (torch.arange(depth) + random.choice([0, 0, size // 2])) // size
        shape = (rows, int(groups.max()) + 1)
        parts = {
            "codes": FP8_NUMBERS[torch.randint(len(FP8_NUMBERS), (rows, depth))]
            if codes == "fp8"
            else torch.randint(-limit, limit, (rows, depth), dtype=torch.int8),
            "scales": (torch.randn(shape) / limit).to(scheme.scale_dtype),
            "zeros": torch.randint(-128, 128, shape, dtype=torch.int8),
        }
        groups = groups[torch.randperm(depth)] if is_shuffled else groups
        made.append(quantised_matrix(str(number), (rows, depth), scheme, parts.__getitem__, groups))
    return torch.stack(made)


def packed(matrices, products=Products.FLOATS):
    arrangement = arrange(matrices)
    return fenced(pack(matrices, arrangement)), format_of(arrangement.layout, products)


def assert_product(out, x, weight, products):
    """Rounding to 16 bits moves an input by at most 2^-16 of its row's largest."""
    x, weight = x.double(), weight.double()
    allowed = (x.abs().amax(-1, keepdim=True) * 2**-16 * bool(products) + 1e-6 * x.abs()) @ weight.abs().T
    assert ((out - x @ weight.T).abs() <= allowed + 1e-5).all()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


@pytest.mark.parametrize("products", Products)
@pytest.mark.parametrize("codes", ["int4", "int8", "fp8"])
def test_odd_shapes_groups_and_orders(run_kernel, codes, products):
    needs_vnni = products == Products.FUSED_PAIRS and run_kernel.name == "avx512"
    if needs_vnni and "avx512_vnni" not in host_cpu_features():
        pytest.skip("this CPU lacks VNNI")
    for tokens in [1] * 8 + [*range(2, 15), 25, 49, 131]:
        depth, width = random.choice([17, 96, 577, 1201]), random.choice([1, 32, 63, 260])
        matrices, x = random_matrices(codes, 1, width, depth), torch.randn(tokens, depth) + 0.5
        (weight, described), out = packed(matrices, products), unwritten(tokens, width)
        buffers = {"input": fenced(x), "weight": weight, "out": out}
        constants = UNFUSED | described | {"depth": depth, "width": width}
        run_kernel(LINEAR, buffers, constants, tokens, random.choice([1, 7, 14]))
        assert_product(as_tensor(out, tokens, width), x, plain(matrices)[0, :width], products)


@pytest.mark.parametrize("value", [1.0, -3e20, 1e-20, 0.0, torch.nan, torch.inf])
@pytest.mark.parametrize(("codes", "code"), [("int8", -128), ("int4", 7)])
def test_whole_groups_of_the_largest_codes_do_not_overflow(run_kernel, codes, code, value):
    parts = {"codes": torch.full((32, 512), code, dtype=torch.int8), "scales": torch.ones(32, 1)}
    scheme, groups = Scheme(codes, torch.float32, False), torch.zeros(512, dtype=torch.int64)
    weight, described = packed(
        quantised_matrix("", (32, 512), scheme, parts.__getitem__, groups)[None], Products.PAIRS
    )
    buffers = {"input": fenced(torch.full((1, 512), value)), "weight": weight, "out": unwritten(32)}
    run_kernel(LINEAR, buffers, UNFUSED | described | {"depth": 512, "width": 32}, 1, 1)
    out, expected = as_tensor(buffers["out"], 32), torch.full((32,), code * 512 * value)
    if expected.isfinite().all():
        torch.testing.assert_close(out, expected, rtol=1e-4, atol=0)
    else:
        assert not out.isfinite().any()


@pytest.mark.parametrize("codes", ["int4", "int8", "fp8"])
def test_each_expert_has_groups_of_its_own(run_kernel, codes):
    for tokens in (1, 5, 40):
        matrices, experts = random_matrices(codes, 3, 40, 100), torch.randint(3, (tokens, 2))
        (weight, described), x, out = (
            packed(matrices, Products.PAIRS),
            torch.randn(tokens, 100),
            unwritten(tokens, 2, 40),
        )
        buffers = {"input": fenced(x), "experts": fenced(experts), "weight": weight, "out": out}
        constants = {"depth": 100, "width": 40, "matrices": 3, "choices": 2, "input_rows": 1}
        run_kernel(EXPERT_LINEAR, buffers, UNFUSED | described | constants | {"has_experts": True}, tokens, 7)
        for expert, matrix in enumerate(plain(matrices)):
            chosen = (experts == expert).nonzero(as_tuple=True)
            assert_product(as_tensor(out, tokens, 2, 40)[chosen], x[chosen[0]], matrix[:40], True)


@pytest.mark.parametrize("codes", ["int4", "int8", "fp8"] * 2)
def test_embedding_gives_exactly_the_dequantised_rows(run_kernel, codes):
    matrices, out = random_matrices(codes, 1, 75, 90), unwritten(75, 90)
    weight, described = packed(matrices)
    buffers = {"ids": fenced(torch.arange(75)), "weight": weight, "out": out}
    run_kernel(EMBEDDING, buffers, described | {"depth": 90, "first_id": 0, "rows": 75}, 75, 7)
    assert torch.equal(as_tensor(out, 75, 90), plain(matrices)[0, :75])
