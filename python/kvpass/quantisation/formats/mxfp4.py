"""MXFP4 as gpt-oss has it: `_blocks`, [experts, outputs, groups, 16 bytes], and `_scales`, a byte a group."""

import torch

from kvpass.quantisation.config import MX_GROUP, QuantisationConfig
from kvpass.quantisation.formats.parts import Tensors, nibbles, require, scaled_matrix
from kvpass.quantisation.projections import is_transposed
from kvpass.quantisation.saved_names import SavedNames
from kvpass.quantisation.tensor import POWERS_OF_TWO


def _matrices(key: str, blocks: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    require(scales is not None, key, "it lacks its scales")
    assert scales is not None
    require(blocks.dtype == scales.dtype == torch.uint8, key, "its blocks and scales are not bytes")
    require(blocks.dim() in (3, 4) and blocks.numel(), key, "it is no matrix")
    require(
        blocks.shape == (*scales.shape, MX_GROUP // 2), key, "the shapes of its blocks and scales disagree"
    )
    grid, depth = scales.flatten(0, -2).view(POWERS_OF_TWO), scales.shape[-1] * MX_GROUP
    rows = scaled_matrix(
        key, (len(grid), depth), "fp4", lambda: nibbles(blocks).view(-1, depth), grid, (1, MX_GROUP)
    )
    return rows.view(*scales.shape[:-1], depth)


def read_mxfp4(tensors: Tensors, config: QuantisationConfig, names: SavedNames) -> None:
    for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        matrices = _matrices(key, tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales", None))
        tensors[key] = matrices.mT if is_transposed(names.module(key)) else matrices
