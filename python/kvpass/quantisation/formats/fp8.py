"""FP8 (E4M3) weights, with a scale for each tensor, row or block."""

import torch

from kvpass.quantisation.config import Quantisation, QuantisationConfig
from kvpass.quantisation.formats.parts import Tensors, fitting_block, require, scaled_matrix
from kvpass.quantisation.saved_names import SavedNames

_SCALES = ("_scale", "_scale_inv")  # both multiply


def checked_bits(key: str, codes: torch.Tensor) -> torch.Tensor:
    bits = codes.view(torch.int8)
    require((bits & 0x7F).max() < 0x7F, key, "a weight is not a number")
    return bits


def _matrices(
    key: str, codes: torch.Tensor, scales: torch.Tensor, quantisation: Quantisation
) -> torch.Tensor:
    if codes.dim() == 3 and scales.dim() > 0 and len(scales) == len(codes) > 0:  # experts, already stacked
        pairs = enumerate(zip(codes, scales, strict=True))
        return torch.stack([_matrices(f"{key}.{at}", *pair, quantisation) for at, pair in pairs])
    require(codes.dim() == 2 and codes.numel(), key, "it is no matrix")
    block, bits = fitting_block(codes.shape, scales, quantisation), checked_bits(key, codes)
    require(block, key, f"its scales are {list(scales.shape)}")
    assert block
    return scaled_matrix(key, codes.shape, "fp8", lambda: bits, scales, block)


def read_fp8(tensors: Tensors, config: QuantisationConfig, names: SavedNames) -> None:
    for key, tensor in list(tensors.items()):
        if tensor.dtype == torch.float8_e4m3fn and key in tensors:
            scales = [tensors.pop(key + suffix) for suffix in _SCALES if key + suffix in tensors]
            require(len(scales) == 1, key, f"it has {len(scales)} tensors of scales")
            tensors[key] = _matrices(key, tensor, scales[0], config.schemes[0])
