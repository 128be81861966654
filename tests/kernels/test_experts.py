import ctypes
import mmap
import random

import pytest
import torch
from torch.nn import functional

from kvpass.targets.kernels.abi import EXPERT_LINEAR, Activation
from support.buffers import LAYOUTS, as_tensor, fenced, in_panels, packed_floats, unwritten


def check_experts(
    run_kernel, dtype, experts, matrices, depth, width, gated, shares_rows, by_choice=False, hide=False
):
    tokens, choices = experts.shape
    x = torch.randn(tokens, 1 if shares_rows else choices, depth)
    weights = (torch.randn(matrices, 1 + gated, width, depth) / depth**0.5).to(LAYOUTS[dtype])
    biases, out = torch.randn(matrices, 1 + gated, width), unwritten(tokens, choices, width)
    packed, described = packed_floats(weights, dtype)
    for unused in set(range(matrices)) - set(experts.flatten().tolist()) if hide else ():
        size = packed.size // matrices
        assert size % mmap.PAGESIZE == 0
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(packed.ctypes.data + unused * size), size, 0) == 0
    buffers = {
        "input": fenced(x),
        "weight": packed,
        "out": out,
        "experts": None if by_choice else fenced(experts),
    }
    buffers["bias"] = fenced(torch.stack([in_panels(list(parts)) for parts in biases]))
    constants = {"depth": depth, "width": width, **described}
    constants |= {"activation": Activation.SILU, "gated": gated, "matrices": matrices, "choices": choices}
    constants |= {"input_rows": x.shape[1]}
    run_kernel(EXPERT_LINEAR, buffers, constants, tokens, random.choice([1, 7, 14]))

    is_known, experts = (experts >= 0) & (experts < matrices), experts.clamp(0, matrices - 1)
    products = (weights.double()[experts] @ x.double()[:, :, None, :, None])[..., 0] + biases[experts]
    expected = functional.silu(products[:, :, 0]) * (products[:, :, 1] if gated else 1)
    expected[~is_known] = torch.nan
    found = as_tensor(out, *expected.shape).double()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", LAYOUTS)
def test_odd_shapes(run_kernel, dtype):
    torch.manual_seed(0)
    random.seed(0)
    pick = random.choice
    for tokens in (1, 1, 2, 5, 13, 40) * 3:
        matrices, choices, by_choice = pick([3, 9]), pick([1, 2, 3]), pick([False, False, True])
        experts = (
            torch.arange(choices).repeat(tokens, 1)
            if by_choice
            else torch.randint(matrices, (tokens, choices))
        )
        sizes = pick([3, 33, 601]), pick([1, 17, 64, 420])
        check_experts(
            run_kernel, dtype, experts, matrices, *sizes, pick([False, True]), pick([False, True]), by_choice
        )


def test_only_the_chosen_experts_are_read(run_kernel):
    """The others lie in pages that cannot be read."""
    if run_kernel.is_emulated:
        pytest.skip("the emulator is sent whole buffers")
    torch.manual_seed(0)
    check_experts(
        run_kernel, "bf16", torch.tensor([[6, 2]]), 8, mmap.PAGESIZE // 64, 32, True, True, hide=True
    )


@pytest.mark.parametrize(("tokens", "matrices"), [(1, 3), (9, 3), (300, 2), (300, 1100)])
def test_long_runs_many_experts_and_unknown_ones(run_kernel, tokens, matrices):
    torch.manual_seed(0)
    random.seed(0)
    experts = torch.randint(matrices, (tokens, 3))
    experts[::4, 1], experts[2::4, 0] = -1, matrices
    check_experts(run_kernel, "bf12", experts, matrices, 24, 17, False, True)
