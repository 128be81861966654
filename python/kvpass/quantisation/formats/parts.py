"""What the formats share: bit fields, scales and their blocks, and the checks of them."""

from collections.abc import Callable

import numpy as np
import torch

from kvpass.errors import KVPassError
from kvpass.quantisation.config import ZERO_STEPS, Quantisation
from kvpass.quantisation.tensor import POWERS_OF_TWO, QuantisedTensor, Scheme, quantised_matrix

Tensors = dict[str, torch.Tensor]
Block = tuple[int, int]  # the rows and columns that share a scale

_BYTES_AT_ONCE = 2**17  # these stay in a core's cache
_SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, POWERS_OF_TWO)


def require(condition: object, name: str, fault: str) -> None:
    if not condition:
        raise KVPassError(
            f"the quantised weight {name} is damaged, or not as quantization_config says: {fault}"
        )


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Of the bytes along the last axis, the low one first."""
    data = packed.contiguous().view(torch.uint8).reshape(-1)
    # numpy asks for huge pages, and small ones would take longer to map than to fill.
    pairs = torch.from_numpy(np.empty(len(data), np.int16))
    for source, block in zip(data.split(_BYTES_AT_ONCE), pairs.split(_BYTES_AT_ONCE), strict=True):
        block.copy_(source).bitwise_or_(block << 4).bitwise_and_(0x0F0F)
    return pairs.view(torch.int8).view(*packed.shape[:-1], -1)


def signed_fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields along the last axis, lowest first, as signed numbers about the middle of their range."""
    return nibbles(words).sub_(8) if bits == 4 else words.contiguous().view(torch.int8) ^ -128


def check_scales(name: str, scales: torch.Tensor) -> None:
    require(scales.dtype in _SCALE_DTYPES, name, f"its scales are {scales.dtype}")
    is_finite = scales.view(torch.uint8) != 255 if scales.dtype == POWERS_OF_TWO else scales.isfinite()
    require(is_finite.all(), name, "a scale is not a finite number")


def as_grid(values: torch.Tensor) -> torch.Tensor:
    """One for the tensor, or one for each row, may be saved with fewer axes."""
    return values.reshape(-1, 1) if values.dim() < 2 else values


def fitting_block(shape: Block, scales: torch.Tensor, quantisation: Quantisation) -> Block | None:
    """The block that the scales' shape fits: the config's, or else the whole tensor, or else a row."""
    rows, depth = shape
    blocks = [(quantisation.block_rows or rows, quantisation.group or depth), (rows, depth), (1, depth)]
    grid = as_grid(scales).shape
    return next((each for each in blocks if grid == (-(-rows // each[0]), -(-depth // each[1]))), None)


def checked_groups(name: str, column_groups: torch.Tensor, depth: int, count: int) -> torch.Tensor:
    is_list = column_groups.shape == (depth,) and column_groups.dtype in (torch.int32, torch.int64)
    require(is_list and column_groups.min() >= 0 and column_groups.max() < count, name, "its g_idx is wrong")
    return column_groups


def scaled_matrix(
    name: str,
    shape: Block,
    codes: str,
    read_codes: Callable[[], torch.Tensor],
    scales: torch.Tensor,
    block: Block,
    read_zeros: Callable[[], torch.Tensor] | None = None,
    column_groups: torch.Tensor | None = None,
) -> QuantisedTensor:
    """Scales, and any zeros, are [rows of blocks, columns of blocks]. Zeros are whole codes."""
    check_scales(name, scales)
    parts: dict[str, Callable[[], torch.Tensor]] = {"codes": read_codes, "scales": lambda: as_grid(scales)}
    if read_zeros and read_zeros().any():
        parts["zeros"] = lambda: read_zeros() * ZERO_STEPS[codes]
    if column_groups is None:
        column_groups = torch.arange(shape[1]) // block[1]
    scheme = Scheme(codes, scales.dtype, "zeros" in parts)
    return quantised_matrix(name, shape, scheme, lambda part: parts[part](), column_groups, block[0])
