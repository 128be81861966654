"""Quantises a matrix from its own values alone, for `--weights int8` and `--weights int4`."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch

from kvpass.errors import KVPassError
from kvpass.ir.quantised import QuantisedTensor, Scheme, quantised_matrix
from kvpass.planning.quantisation import CODE_BITS, ZERO_STEPS, Quantisation

_BATCH_ELEMENTS = 2**17  # what stays in a core's cache through the search
# How many codes a group's range is spread over at first, beyond those that there are.
_STRETCHES = (-0.5, 0, 0.5, 1)
_SMALLEST_SCALE = 2**-24  # of f16
# A column's importance doubles this often for each doubling or halving of its mean square, up to a limit.
_IMPORTANCE_SLOPE, _MOST_UNUSUAL = 6, 2


def _as_stored(scales: torch.Tensor) -> torch.Tensor:
    return scales.clamp(min=_SMALLEST_SCALE).half().float()


def _codes(values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, limit: int) -> torch.Tensor:
    return torch.addcdiv(zeros, values, scales).round_().clamp_(-limit, limit - 1)


def _importance(batches: Sequence[torch.Tensor]) -> torch.Tensor:
    """Of each column. Training leaves one unusually large or small where its inputs are outliers."""
    sums = torch.zeros(batches[0].shape[1], dtype=torch.float64)
    for batch in batches:
        squares = batch.double().square()
        sums += (squares / squares.mean(1, keepdim=True)).nansum(0)
    by_chance = 4 / math.sqrt(sum(map(len, batches)))  # two standard deviations, for normal weights
    unusual = (sums / sums.mean()).log2().abs().nan_to_num() - by_chance
    return (_IMPORTANCE_SLOPE * unusual.clamp(0, _MOST_UNUSUAL)).exp2().half().float()


def _in_groups(rows: torch.Tensor, size: int) -> torch.Tensor:
    """A group becomes a column, so that sums over it are sums of whole rows."""
    return torch.nn.functional.pad(rows.float(), (0, -rows.shape[1] % size)).reshape(-1, size).T.contiguous()


def _fit_with_zeros(
    values: torch.Tensor, importance: torch.Tensor, limit: int, steps: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds each column in a few ways, fits a line through each, and keeps the one with the least error."""
    low, high = values.amin(0).clamp(max=0), values.amax(0).clamp(min=0)
    # Errors in large weights harm the model more.
    shares = values.square()
    shares = (0.3 * shares + shares.mean(0) + _SMALLEST_SCALE**2) * importance
    shares /= shares.sum(0)
    mean, best = (shares * values).sum(0), None
    centred = shares * (values - mean)
    for stretch in _STRETCHES:
        scales = _as_stored((high - low) / (2 * limit - 1 + stretch))
        codes = _codes(values, scales, -0.5 - (high + low) / 2 / scales, limit)
        middle = (shares * codes).sum(0)
        codes -= middle
        spread, along = (shares * codes.square()).sum(0), (codes * centred).sum(0)
        scales = _as_stored(torch.where(spread > 1e-6, along / spread, scales))
        exact = middle - mean / scales
        zeros = (exact * steps).round().clamp(-128, 127) / steps
        loss = scales * (scales * (spread + (zeros - exact) ** 2) - 2 * along)
        found = torch.stack([loss, scales, zeros])
        best = found if best is None else torch.where(loss < best[0], found, best)
    assert best is not None
    return best[1], best[2]


@lru_cache(maxsize=8)  # each device takes its share of the same few matrices in turn
def _quantise(name: str, source: "_Source", quantisation: Quantisation) -> dict[str, torch.Tensor]:
    (rows, depth), size, limit = (
        source.matrix.shape,
        quantisation.group,
        2 ** (CODE_BITS[quantisation.codes] - 1),
    )
    steps, found = ZERO_STEPS[quantisation.codes], []
    batches = source.matrix.split(max(_BATCH_ELEMENTS // depth, 1))
    importance = _in_groups(_importance(batches)[None], size) if quantisation.has_zeros else None
    for batch in batches:
        values = _in_groups(batch, size)
        if importance is not None:
            scales, zeros = _fit_with_zeros(values, importance.repeat(1, len(batch)), limit, steps)
        else:
            scales, zeros = _as_stored(values.abs().amax(0) / (limit - 1)), torch.zeros(values.shape[1])
        if not scales.isfinite().all():
            raise KVPassError(
                f"{name} has values that {quantisation.codes} cannot hold; use --weights checkpoint"
            )
        found.append(
            (
                _codes(values, scales, zeros, limit).T.to(torch.int8),
                scales.half(),
                (zeros * steps).to(torch.int8),
            )
        )
    codes, scales, zeros = (torch.cat(each).reshape(rows, -1) for each in zip(*found, strict=True))
    return {"codes": codes[:, :depth], "scales": scales, "zeros": zeros}


class _Source:
    """Hashed by identity."""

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
