"""Quantises a matrix from its own values alone, for `--weights int8` and `--weights int4`."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from kvpass.errors import KVPassError
from kvpass.quantisation.config import CODE_BITS, ZERO_STEPS, Quantisation
from kvpass.quantisation.tensor import QuantisedTensor, Scheme, quantised_matrix

_BATCH_ELEMENTS = 2**17  # what stays in a core's cache through the search
# The candidate scales: a group's range is divided by the codes' range plus each of these.
_STRETCHES = torch.tensor([-0.5, 0, 0.5, 1])[:, None]
_SMALLEST_SCALE = 2**-24  # of f16
# importance = 2 ** (slope * |log2(a column's mean square / the average)|), with that logarithm clamped.
_IMPORTANCE_SLOPE, _MAX_UNUSUAL = 6, 2


def _as_stored(scales: torch.Tensor) -> torch.Tensor:
    return scales.clamp(min=_SMALLEST_SCALE).half().float()


def _round(values: torch.Tensor, limit: int) -> torch.Tensor:
    return values.round_().clamp_(-limit, limit - 1)


def _importance(batches: Sequence[torch.Tensor]) -> torch.Tensor:
    """Of each column. Training leaves one unusually large or small where its inputs are outliers."""
    sums = torch.zeros(batches[0].shape[1], dtype=torch.float64)
    for batch in batches:
        squares = batch.to(torch.float64, copy=True).square_()
        sums.addmv_(squares.T, squares.mean(1).reciprocal_().nan_to_num_(posinf=0))
    by_chance = 4 / math.sqrt(sum(map(len, batches)))  # two standard deviations, for normal weights
    unusual = (sums / sums.mean()).log2().abs().nan_to_num() - by_chance
    return (_IMPORTANCE_SLOPE * unusual.clamp(0, _MAX_UNUSUAL)).exp2().half().float()


def _in_groups(rows: torch.Tensor, size: int) -> torch.Tensor:
    """[groups, size], in f32."""
    padding = -rows.shape[1] % size
    return (torch.nn.functional.pad(rows, (0, padding)) if padding else rows).float().reshape(-1, size)


def _fit_with_zeros(
    groups: torch.Tensor, importance: torch.Tensor, limit: int, steps: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds each group at each candidate scale, and keeps the best weighted least-squares fit."""
    # A group becomes a column, so that sums over it are sums of whole rows. Three axes transpose faster.
    values = groups[None].mT.contiguous()[0]
    low, high = values.amin(0).clamp_(max=0), values.amax(0).clamp_(min=0)
    # Errors in large weights harm the model more.
    shares = values * values
    mean_square = shares.mean(0)
    shares.mul_(0.3).add_(mean_square).add_(_SMALLEST_SCALE**2).mul_(importance)
    shares /= shares.sum(0)
    codes, terms = torch.empty_like(values), shares * values
    mean = terms.sum(0)
    centred = (values - mean).mul_(shares)

    scales = _as_stored((high - low) / (2 * limit - 1 + _STRETCHES))
    offsets = -0.5 - (high + low) / 2 / scales
    middle, spread, along = torch.empty(3, *scales.shape)
    for at in range(len(_STRETCHES)):  # in place, so that all stays in the cache
        _round(torch.addcdiv(offsets[at], values, scales[at], out=codes), limit)
        codes -= torch.sum(torch.mul(shares, codes, out=terms), 0, out=middle[at])
        torch.sum(torch.mul(codes, codes, out=terms).mul_(shares), 0, out=spread[at])
        torch.sum(codes.mul_(centred), 0, out=along[at])
    scales = _as_stored(torch.where(spread > 1e-6, along / spread, scales))
    exact = middle - mean / scales
    zeros = (exact * steps).round_().clamp_(-128, 127) / steps
    losses = scales * (scales * (spread + (zeros - exact) ** 2) - 2 * along)
    best = losses.min(0, keepdim=True).indices
    return scales.gather(0, best).T, zeros.gather(0, best).T


@lru_cache(maxsize=8)  # each device takes its share of the same few matrices in turn
def _quantise(name: str, source: "_Source", quantisation: Quantisation) -> dict[str, torch.Tensor]:
    (rows, depth), size = source.matrix.shape, quantisation.group
    limit, steps = 2 ** (CODE_BITS[quantisation.codes] - 1), ZERO_STEPS[quantisation.codes]
    count, batch_rows = -(-depth // size), min(max(_BATCH_ELEMENTS // depth, 1), rows)
    # numpy asks for huge pages, and small ones would take longer to map than to fill.
    codes = torch.from_numpy(np.empty((rows * count, size), np.int8))
    scales, zeros = (torch.zeros(rows * count, 1, dtype=each) for each in (torch.float16, torch.int8))
    batches = source.matrix.split(batch_rows)
    if quantisation.has_zeros:
        importance = _in_groups(_importance(batches)[None], size).T.repeat(1, batch_rows)
    for number, batch in enumerate(batches):
        groups, start = _in_groups(batch, size), number * batch_rows * count
        own = slice(start, start + len(groups))
        if quantisation.has_zeros:
            scale, zero = _fit_with_zeros(groups, importance[:, : len(groups)], limit, steps)
            zeros[own], exact = zero * steps, (groups / scale).add_(zero)
        else:
            scale = _as_stored(groups.abs().amax(1, keepdim=True) / (limit - 1))
            exact = groups / scale
        codes[own], scales[own] = _round(exact, limit), scale
    if not scales.isfinite().all():
        raise KVPassError(
            f"{name} has values that {quantisation.codes} cannot hold; use --weights checkpoint"
        )
    return {
        "codes": codes.view(rows, -1)[:, :depth],
        "scales": scales.view(rows, -1),
        "zeros": zeros.view(rows, -1),
    }


class _Source:
    """Wraps a matrix as a cache key that is hashed by identity."""

    def __init__(self, matrix: torch.Tensor) -> None:
        self.matrix = matrix


def quantise(name: str, tensor: torch.Tensor, quantisation: Quantisation) -> QuantisedTensor:
    """Along the last axis. The work is done when the codes are first needed."""
    source = _Source(tensor.reshape(-1, tensor.shape[-1]))
    scheme = Scheme(quantisation.codes, torch.float16, quantisation.has_zeros)
    column_groups = torch.arange(tensor.shape[-1]) // quantisation.group
    return quantised_matrix(
        name,
        source.matrix.shape,
        scheme,
        lambda part: _quantise(name, source, quantisation)[part],
        column_groups,
    ).view(tensor.shape)
