"""Stores the weights under the names and in the types that the IR has before any folding."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from iree.compiler import ir

from kvpass.ir.evaluate import torch_dtype
from kvpass.ir.graph import functions, ops_in
from kvpass.ir.parameters import PARAMETER, key_of
from kvpass.ir.tensors import TensorType, type_of
from kvpass.quantisation.tensor import plain
from kvpass.weights.archive import ArchiveWriter


def parameters_of(module: ir.Operation) -> dict[str, TensorType]:
    return {key_of(op): type_of(op.result) for each in functions(module) for op in ops_in(each, PARAMETER)}


def write_parameters(
    path: Path, types: Mapping[str, TensorType], read: Callable[[str], torch.Tensor]
) -> None:
    with ArchiveWriter(path, {key: each.byte_size for key, each in types.items()}) as writer:
        for key, each in types.items():
            stored = plain(read(key)).to(torch_dtype(each.dtype)).reshape(-1).contiguous()
            writer.write(key, stored.view(torch.uint8).numpy().data)
