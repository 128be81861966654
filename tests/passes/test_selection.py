"""A selection, pushed up through each view, against the same selection made afterwards."""

import pytest
import torch
from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import block_of, functions, terminator
from kvpass.ir.pass_manager import mlir_context
from kvpass.ir.tensors import TensorType
from kvpass.passes.sharding.selection import Selector


@pytest.mark.parametrize(
    ("before", "after", "indices", "passes"),
    [
        ((1, -1, 1, 4, 2), (1, -1, 1, 8), [0, 0], True),
        ((1, -1, 3, 4, 2), (1, -1, 3, 8), [2, 0, 0], True),
        ((1, -1, 3, 4), (1, -1, 12), [4, 5, 6, 7], True),
        ((1, -1, 2, 3, 4), (1, -1, 6, 4), [2, 3], False),
    ],
)
def test_views(before, after, indices, passes):
    with mlir_context():
        module = ir.Module.parse(f"func.func @f(%x: {TensorType(before).as_torch()}) {{ return }}")
        (function,) = functions(module.operation)
        (argument,), end = block_of(function).arguments, terminator(function)
        viewed, selector = Builder(end).view(argument, after), Selector(end)
        selected = selector.select(viewed, 2, indices)
        x = torch.randn([5 if size == -1 else size for size in before])
        assert torch.equal(evaluate(selected, {argument: x}), x.reshape(after)[:, :, indices])
        assert (not selector.obstacles) == passes
