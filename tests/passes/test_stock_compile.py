"""The passes on IR from plain torch-mlir, compiled by `iree-compile` with no flag of ours."""

import iree.compiler
import iree.runtime
import numpy as np
import pytest
import torch
from torch_mlir import fx

from kvpass.cli.opt import main

TOKENS = 12


class Block(torch.nn.Module):
    """Four query heads on two KV heads, with inline weights."""

    def __init__(self, style):
        super().__init__()
        self.style = style
        self.qkv, self.out = torch.nn.Linear(10, 64), torch.nn.Linear(32, 10)

    def forward(self, x):
        query, key, value = (
            each.unflatten(-1, (-1, 8)).transpose(1, 2) for each in self.qkv(3 * x).split([32, 16, 16], -1)
        )
        key, value = (each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (key, value))
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        if self.style == "is_causal":
            heads = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        elif self.style == "window":
            heads = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, (distance >= 0) & (distance < 3)
            )
        else:
            scores = torch.tanh(query @ key.mT / 3) * 1.5
            heads = scores.masked_fill(distance < 0, -torch.inf).softmax(-1) @ value
        return self.out(heads.transpose(1, 2).flatten(2))


def compile_with(tmp_path, block, x, *passes):
    program = torch.export.export(block, (x,), dynamic_shapes=[{1: torch.export.Dim.AUTO}])
    (tmp_path / "in.mlir").write_text(str(fx.export_and_import(program, decomposition_table={})))
    assert (
        main(
            [
                str(tmp_path / "in.mlir"),
                "--raise-attention",
                *passes,
                "--lower-attention",
                "-o",
                str(tmp_path / "out.mlir"),
            ]
        )
        == 0
    )
    module = iree.compiler.compile_file(str(tmp_path / "out.mlir"), target_backends=["llvm-cpu"])
    return iree.runtime.load_vm_flatbuffer(module, driver="local-sync").main


@pytest.mark.parametrize("style", ["is_causal", "window", "soft cap"])
def test_cached_decoding_matches(tmp_path, style):
    torch.manual_seed(0)
    block, x = Block(style), torch.randn(1, TOKENS, 10)
    passes = [
        "--inject-causal-mask=context=32",
        "--replicate-kv-heads=repeat=2",
        "--inject-kv-cache=context=32,kv-dtype=f32",
    ]
    run = compile_with(tmp_path, block, x, *passes)
    chunks = [np.arange(5), np.arange(5, TOKENS - 1), np.array([TOKENS - 1])]
    results = [np.asarray(run(x[:, chunk].numpy(), chunk, 0 * chunk)) for chunk in chunks]
    np.testing.assert_allclose(np.concatenate(results, 1), block(x).data, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("style", "injected"), [("is_causal", False), ("window", False), ("soft cap", False), ("window", True)]
)
def test_attention_without_a_cache_matches(tmp_path, style, injected):
    torch.manual_seed(0)
    block, x = Block(style), torch.randn(1, TOKENS, 10)
    run = compile_with(tmp_path, block, x, *["--inject-causal-mask=context=32"] * injected)
    np.testing.assert_allclose(
        np.asarray(run(x.numpy(), *[np.arange(TOKENS)] * injected)), block(x).data, rtol=0, atol=1e-5
    )
