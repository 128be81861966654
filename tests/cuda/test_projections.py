"""Each projection kernel against float64, on shapes that fill no panel, slab or tile."""

from dataclasses import asdict
from operator import methodcaller

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvpass.quantisation.packing import arrange, pack
from kvpass.quantisation.tensor import POWERS_OF_TWO, Scheme, plain, quantised_matrix
from kvpass.targets.cuda import linear
from kvpass.targets.cuda.launch import MULTIPROCESSORS
from kvpass.targets.cuda.linear import Projection, Tiling
from kvpass.targets.kernels.abi import Activation, Dot, Element, NormKind, WeightFormat
from kvpass.targets.kernels.packing import format_of
from support.buffers import DTYPES, in_panels
from support.cuda_kernels import chosen, run

full = pytest.mark.full

# The codes, the group, the scales' type, and whether there are zeros.
QUANTISED = {
    "int8": ("int8", 64, torch.float16, False),
    "int8 with zeros": ("int8", 32, torch.float32, True),
    "int4": ("int4", 32, torch.float16, True),
    "int4 in long groups": ("int4", 96, torch.bfloat16, False),
    "fp8": ("fp8", 128, torch.float32, False),
    "fp4": ("fp4", 32, POWERS_OF_TWO, False),
}
FORMATS = ["bf16", "f16", *QUANTISED]
ACTIVATIONS = {
    Activation.IDENTITY: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.RELU: functional.relu,
}
# Each kernel, and a count of tokens that leaves its last block short.
KERNELS = {
    "row": (methodcaller("row", panel_parts=1), 1),
    "row in parts": (methodcaller("row"), 1),
    "batch": (methodcaller("batch"), 19),
    "tile": (methodcaller("tile", linear.SMALL_TILES), 67),
}
TILINGS = [linear.EXPERT_TILES, linear.LARGE_TILES, linear.LARGE_QUANTISED_TILES, Tiling(4, 2, 2, 8)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def in_slabs(rows):
    """Word for word what lib/cuda/slabs.cuh says."""
    rows = functional.pad(rows, (0, -rows.shape[1] % 32))
    panel, slab, a, b, quad, in_quad, c, d, half = np.ix_(
        *map(range, (len(rows) // 32, rows.shape[1] // 32, 2, 2, 8, 4, 2, 2, 2))
    )
    places = 32 * panel + 4 * quad + 2 * b + d, 32 * slab + 8 * in_quad + 4 * a + 2 * c + half
    return rows.view(torch.int16).numpy()[places].copy()


def random_weights(name, matrices, rows, depth):
    """Their bytes, their constants and their values."""
    if name in DTYPES:
        values = (torch.randn(matrices * rows, depth) / depth**0.5).to(DTYPES[name])
        described = asdict(WeightFormat(Element[name.upper()], 32, -(-depth // 32)))
        return in_slabs(values), described, values.view(matrices, rows, depth).double()
    codes, group, scale_dtype, has_zeros = QUANTISED[name]
    limit, shape = 8 if codes.endswith("4") else 128, (matrices * rows, -(-depth // group))
    parts = {
        "codes": torch.randint(-limit, limit, (shape[0], depth), dtype=torch.int8) + 8 * (codes == "fp4"),
        "scales": ((torch.rand(shape) + 0.5) / limit / depth**0.5).to(scale_dtype),
        "zeros": torch.randint(-128, 128, shape, dtype=torch.int8),
    }
    if codes == "fp8":  # not its NaN
        parts["codes"][parts["codes"] & 0x7F == 0x7F] = 0
    scheme = Scheme(codes, scale_dtype, has_zeros)
    made = quantised_matrix(name, (shape[0], depth), scheme, parts.__getitem__, torch.arange(depth) // group)
    made = made.view(matrices, rows, depth)
    arrangement = arrange(made)
    return pack(made, arrangement).numpy(), format_of(arrangement.layout, Dot.F32), plain(made).double()


def check(name, choose, tokens, *, depth=379, width=45, inputs=None, experts=None, error=1e-6, **options):
    """`error` is allowed for each term's magnitude; f32 itself has a tenth of the default."""
    given = {"norm": NormKind.NONE, "activation": Activation.IDENTITY, "gated": False, "epsilon": 1e-3}
    given |= {"matrices": 1, "choices": 1, "input_rows": 1, "depth": depth, "width": width} | options
    matrices, choices, columns = given["matrices"], given["choices"], 16 if given["gated"] else 32
    rows = -(-width // columns) * 32
    weight, described, values = random_weights(name, matrices, rows, depth)
    assert linear.takes_weights(described)
    x = torch.randn(tokens, given["input_rows"], depth) + 0.5 if inputs is None else inputs
    norm_weights = torch.randn(2, depth)
    bias = torch.randn(matrices, rows) * bool(options.get("bias"))
    residual = torch.randn(tokens, choices, width) * bool(options.get("residual"))

    projection = Projection(described | given)
    buffers = {
        "input": x.numpy(),
        "norm_weights": norm_weights[: given["norm"]].numpy() if given["norm"] else None,
        "experts": None if experts is None else experts.numpy(),
        "weight": weight,
        "bias": bias.numpy() if options.get("bias") else None,
        "residual": residual.numpy() if options.get("residual") else None,
        "packed_inputs": np.full(tokens * projection.packed_input_bytes, -1, np.int8),
        "out": np.full((tokens, choices, width), np.nan, np.float32),
    }
    launch = choose(projection)
    for each in [launch] if "_row_" in launch.function else [projection.pack_inputs(), launch]:
        run(each, buffers, tokens)

    x, norm_weights = x.double().expand(-1, choices, -1), norm_weights.double()
    if given["norm"] == NormKind.RMS:
        x = functional.rms_norm(x, [depth], norm_weights[0], given["epsilon"])
    elif given["norm"] == NormKind.LAYER:
        x = functional.layer_norm(x, [depth], *norm_weights, given["epsilon"])
    numbers = torch.arange(choices).expand(tokens, -1) if experts is None else experts
    is_known, numbers = (numbers >= 0) & (numbers < matrices), numbers.clamp(0, matrices - 1)
    sums = torch.einsum("tcd,tcrd->tcr", x, values[numbers]) + bias[numbers]
    sizes = torch.einsum("tcd,tcrd->tcr", x.abs(), values[numbers].abs()) + bias[numbers].abs()
    halves = sums.unflatten(-1, (-1, 32 // columns, columns))
    expected = ACTIVATIONS[given["activation"]](halves[..., 0, :])
    expected = (expected * halves[..., 1, :] if given["gated"] else expected).flatten(-2)[
        ..., :width
    ] + residual
    allowed = (
        error * sizes.amax(-1, keepdim=True) * (sums.abs().amax(-1, keepdim=True) if given["gated"] else 1)
    )
    out = torch.from_numpy(buffers["out"])
    assert out[~is_known].isnan().all()
    assert ((out - expected).abs() / allowed)[is_known].max() <= 1


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name, kernel):
    check(name, *KERNELS[kernel])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "fused",
    [
        {"norm": NormKind.RMS, "activation": Activation.SILU, "gated": True},
        {"norm": NormKind.LAYER, "activation": Activation.GELU, "bias": True},
        {"activation": Activation.GELU_TANH, "gated": True, "bias": True},
        {"activation": Activation.RELU, "residual": True},
    ],
    ids=lambda fused: fused["activation"].name,
)
def test_what_is_fused(kernel, fused):
    check("bf16", *KERNELS[kernel], depth=74, **fused)


@pytest.mark.parametrize("name", ["bf16", "int4"])
@pytest.mark.parametrize("warps", [1, 2, 16])
def test_warps_with_several_runs_or_with_none(name, warps):
    for parts in (1, 2, 4):
        check(name, methodcaller("row", warps, parts), 1, depth=608, norm=NormKind.RMS)
    check(name, methodcaller("batch", warps), 3, depth=608, norm=NormKind.RMS)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("parts", [2, 4])
def test_parts_of_panels_over_whole_runs(name, parts):
    check(name, methodcaller("row", 1, parts), 1, residual=True, bias=True)


@pytest.mark.parametrize(
    ("hidden", "inner", "queries", "keys"),
    [
        pytest.param(4096, 14336, 4096, 1024, id="Llama-3-8B"),
        pytest.param(3072, 8192, 3072, 1024, id="Llama-3.2-3B"),
        pytest.param(2048, 8192, 2048, 512, id="Llama-3.2-1B"),
        pytest.param(1536, 8960, 1536, 256, id="Qwen2.5-1.5B"),
        pytest.param(1152, 6912, 1024, 256, id="Gemma-3-1B"),
    ],
)
def test_decoding_has_a_block_for_every_multiprocessor(hidden, inner, queries, keys):
    shapes = [(hidden, queries + 2 * keys, 0), (queries, hidden, 0), (hidden, inner, 1), (inner, hidden, 0)]
    for depth, width, gated in shapes:
        given = asdict(WeightFormat(Element.BF16, 32, depth // 32)) | {"width": width, "gated": gated}
        assert chosen(Projection(given).launches(), 1).grid[0].blocks(1) >= MULTIPROCESSORS


@pytest.mark.parametrize("name", ["bf16", pytest.param("f16", marks=full), pytest.param("int4", marks=full)])
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_each_tiling(name, tiling):
    check(name, methodcaller("tile", tiling), tiling.rows + 9, depth=160, width=140, residual=True)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["f16", "int8"])
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_inputs_beyond_the_range_of_f16(name, kernel, size):
    choose, tokens = KERNELS[kernel]
    inputs = torch.randn(tokens, 1, 128) * size
    inputs[..., 5] *= 1000
    check(name, choose, tokens, depth=128, inputs=inputs)


@pytest.mark.parametrize("kernel", ["batch", "tile"])
@pytest.mark.parametrize(("name", "error"), [("bf16", 2**-9), ("f16", 2**-12)])
def test_inputs_in_one_term(name, error, kernel):
    check(name, *KERNELS[kernel], depth=96, dot=Dot.BF16, error=error)
    with pytest.raises(AssertionError):
        check(name, *KERNELS[kernel], depth=96, dot=Dot.BF16)


@pytest.mark.parametrize("name", ["bf16", "int4"])
@pytest.mark.parametrize(("tokens", "input_rows"), [(1, 1), (2, 2), (40, 1), (150, 2)])
def test_experts(name, tokens, input_rows):
    """Expert 3 has several times its share, 4 has no row, and some rows have no expert."""
    experts = torch.tensor([0, 1, 2, 3, 3, 3, 3, 3, 3, 5, 6, 7])[torch.randint(12, (tokens, 2))]
    experts[1::7, 0], experts[5::9, 1] = -1, 2**32
    sizes = {"matrices": 8, "choices": 2, "input_rows": input_rows, "depth": 64, "width": 20}
    check(name, lambda each: chosen(each.launches(), tokens), tokens, experts=experts, bias=True, **sizes)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_matrix_for_each_head(kernel):
    check("f16", *KERNELS[kernel], depth=20, width=12, matrices=3, choices=3, input_rows=3)


@pytest.mark.parametrize("name", ["bf16", "f16"])
def test_embedding(name):
    table = torch.randn(45, 75).to(DTYPES[name])
    given = asdict(WeightFormat(Element[name.upper()], 32, 3)) | {"depth": 75, "first_id": 10, "rows": 45}
    ids, out = np.array([*range(10, 55), 9, 55, -1, 2**32 + 10]), np.full((49, 75), np.nan, np.float32)
    buffers = {"ids": ids, "weight": in_slabs(in_panels([table]).flatten(0, 2)), "out": out}
    run(chosen(linear.embedding(given), 49), buffers, 49)
    assert (out[:45] == table.float().numpy()).all() and not out[45:].any()
