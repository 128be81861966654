import ctypes
import mmap
import random

import pytest
import torch
from torch.nn import functional

from kvpass.targets.kernels.abi import EXPERT_LINEAR, Activation
from support.buffers import DTYPES, as_tensor, fenced, in_panels, plain_format, unwritten


def check_experts(
    run_kernel, dtype, experts, matrices, depth, width, gated, shares_rows, by_choice=False, hide=False
):
    tokens, choices = experts.shape
    x = torch.randn(tokens, 1 if shares_rows else choices, depth)
    weights = (torch.randn(matrices, 1 + gated, width, depth) / depth**0.5).to(DTYPES[dtype])
    biases, out = torch.randn(matrices, 1 + gated, width), unwritten(tokens, choices, width)
    order = (0, 3, 2, 1) if dtype == "bf16" else (0, 3, 1, 2)
    packed = fenced(torch.stack([in_panels(list(parts)).permute(order) for parts in weights]))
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
    constants = {"depth": depth, "width": width, **plain_format(dtype, depth), "has_bias": True}
    constants |= {"activation": Activation.SILU, "gated": gated, "matrices": matrices, "choices": choices}
    constants |= {"input_rows": x.shape[1], "has_experts": not by_choice}
    run_kernel(EXPERT_LINEAR, buffers, constants, tokens, random.choice([1, 7, 14]))

    products = (weights.double()[experts] @ x.double()[:, :, None, :, None])[..., 0] + biases[experts]
    expected = functional.silu(products[:, :, 0]) * (products[:, :, 1] if gated else 1)
    torch.testing.assert_close(as_tensor(out, *expected.shape).double(), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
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
    if run_kernel.name == "emulated neon":
        pytest.skip("the emulator is sent whole buffers")
    torch.manual_seed(0)
    check_experts(
        run_kernel, "bf16", torch.tensor([[6, 2]]), 8, mmap.PAGESIZE // 64, 32, True, True, hide=True
    )
