"""Rounds tensors in PyTorch as the caches and the kernels do."""

import math
from collections.abc import Callable
from typing import Any

import torch

from kvpass.cache_types import decode, encode
from kvpass.exporter.projections import Weights
from kvpass.ir.attention import Attention
from kvpass.ir.interpret import attention_weights
from kvpass.targets.kernels.abi import INT8_GROUP

_LONGEST_GROUP = 256  # of an int16 product with float weights
# The L2 norms of an input's group and a weight's, in units. No sum of their products overflows int32.
_INPUT_NORM, _WEIGHT_NORM = 65000, 32700
_SCALED_SUM = 126  # of the positive or the negative ones of four inputs, in the scaled int8 product
_SPAN_KEYS = 128  # that attention rounds together
_TO_POWER_OF_TWO = 1.47  # the root mean square of the factor by which a weight's unit is rounded up

Unit = Callable[[torch.Tensor], torch.Tensor]


def _in_units(rows: torch.Tensor, group: int, unit_of: Unit) -> torch.Tensor:
    depth = rows.shape[-1]
    groups = torch.nn.functional.pad(rows, (0, -depth % group)) if depth % group else rows.contiguous()
    groups = groups.unflatten(-1, (-1, group))
    units = unit_of(groups).clamp_(min=torch.finfo(torch.float32).tiny)
    return (groups / units).round_().mul_(units).flatten(-2)[..., :depth]


def _in_int16(rows: torch.Tensor, unit_of: Unit) -> torch.Tensor:
    """In equal groups, each a multiple of 8."""
    count = math.ceil(rows.shape[-1] / _LONGEST_GROUP)
    return _in_units(rows, 8 * math.ceil(rows.shape[-1] / count / 8), unit_of)


def _absmax(groups: torch.Tensor) -> torch.Tensor:
    return groups.abs().amax(-1, keepdim=True)


def _input_unit(groups: torch.Tensor) -> torch.Tensor:
    return torch.maximum(_absmax(groups) / 32767, groups.norm(dim=-1, keepdim=True) / _INPUT_NORM)


def _weight_unit(groups: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(groups.norm(dim=-1, keepdim=True) / _WEIGHT_NORM)


def _in_scaled_fours(rows: torch.Tensor) -> torch.Tensor:
    """Every other one of 8 inputs. Their multiplier has 10 bits, so it is taken as exact."""
    depth = rows.shape[-1]
    fours = torch.nn.functional.pad(rows, (0, -depth % 8)).unflatten(-1, (-1, 4, 2))
    units = (fours.abs().sum(-2, keepdim=True) + fours.sum(-2, keepdim=True).abs()) / (2 * _SCALED_SUM)
    units.clamp_(min=torch.finfo(torch.float32).tiny)
    return (fours / units).round_().mul_(units).flatten(-3)[..., :depth]


def round_input(rows: torch.Tensor, weights: Weights, dtype: str) -> torch.Tensor:
    """A projection's input. Where a kernel rounds the weights too, the input carries both errors.

    Rounding a group of weights w to |w| / n gives a product with x the variance that rounding x to |x| / n
    does, and there are far fewer inputs than weights.
    """
    if dtype == "f32":
        return rows
    if dtype == "bf16":
        return rows.lerp(rows.bfloat16().float(), 1 if weights.stored == "bf16" else math.sqrt(2))
    if dtype == "int8" and weights.scales_fours:
        return _in_scaled_fours(rows)
    if dtype == "int8":
        return _in_units(rows, INT8_GROUP, lambda groups: _absmax(groups) / 127)
    if weights.group:
        return _in_units(rows, weights.group, lambda groups: _absmax(groups) / 32767)
    return _in_int16(rows, lambda groups: _input_unit(groups).hypot(_weight_unit(groups) * _TO_POWER_OF_TWO))


def as_cached(heads: torch.Tensor, dtype: str) -> torch.Tensor:
    if dtype == "f16":  # numpy converts these slowly
        return heads.half().float()
    return torch.from_numpy(decode(encode(heads.contiguous().numpy(), dtype)))


def attend_in_int16(attention: Attention, query: Any, key: Any, value: Any, sinks: Any) -> torch.Tensor:
    weights = attention_weights(attention, _in_int16(query, _input_unit), _in_int16(key, _weight_unit), sinks)
    # A column of values is rounded over a span of keys, and a whole span has a larger norm than a short text.
    growth = math.sqrt(max(_SPAN_KEYS / value.shape[2], 1))
    columns = value[..., : attention.value_width].mT
    columns = _in_units(columns, _SPAN_KEYS, lambda groups: _weight_unit(groups) * growth)
    return _in_units(weights, _SPAN_KEYS, _weight_unit) @ columns.mT[:, list(attention.head_map)]
