"""`kvpass.pack`: a quantised weight, as the words that the kernels read."""

from __future__ import annotations

from dataclasses import asdict, fields
from typing import TYPE_CHECKING

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder, from_attribute
from kvpass.ir.tensors import TensorType, shape_of

if TYPE_CHECKING:  # these import torch, which most passes do without
    import torch

    from kvpass.quantisation.packing import Arrangement
    from kvpass.quantisation.tensor import QuantisedTensor

PACK = "kvpass.pack"


def build_pack(builder: Builder, matrices: ir.Value, arrangement: Arrangement) -> ir.Value:
    layout, (count, rows, _) = arrangement.layout, shape_of(matrices)
    order = [builder.integers(arrangement.order)] if layout.has_order else []
    words = rows * layout.row_bytes // 4 + layout.has_order * layout.groups * layout.group
    return builder.custom(
        PACK, [TensorType((count, words), "si32")], [matrices, *order], **asdict(layout)
    ).result


def run_pack(op: ir.Operation, matrices: QuantisedTensor, order: torch.Tensor | None = None) -> torch.Tensor:
    from kvpass.quantisation.packing import Arrangement, WeightLayout, pack

    layout = WeightLayout(*(from_attribute(op.attributes[field.name]) for field in fields(WeightLayout)))
    in_order = np.tile(np.arange(layout.groups * layout.group), (len(matrices), 1))
    return pack(matrices, Arrangement(layout, in_order if order is None else order.numpy()))
