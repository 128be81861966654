"""Measures what rounding costs a model: that of its cache, and that of the kernels' arithmetic.

The module's own IR is run in PyTorch on a short text, exactly and with the rounding. So what is rounded is
what the cache will hold and the kernels will take, for any model and any target.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from iree.compiler import ir

from kvpass.cache_types import OVERFLOWS
from kvpass.exporter.projections import Weights
from kvpass.exporter.rounding import as_cached, attend_in_int16, round_input
from kvpass.ir.attention import Attention, decoder_function
from kvpass.ir.experts import EXPERT_LINEAR
from kvpass.ir.graph import ops_in
from kvpass.ir.interpret import Variant, attend, logits_of
from kvpass.targets.arithmetic import Arithmetic

_HEADROOM = 8  # other texts, and longer ones, have larger keys and values than the probe's
# The probe's time grows with tokens times weights, and the rest of an export's with the weights alone.
_FEWEST_TOKENS, _MAX_TOKENS, _TOKEN_WEIGHTS = 48, 192, 1e10
# A token that changes its experts loses far more than others do, and a short text may have none. Such tokens
# grow in number as rounding errors grow, and the others' loss with its square. So magnified errors show them.
_MAGNIFICATION = 32
_ROUTING_MARGIN = 2  # a few of those tokens make up most of their loss, so a sample mostly falls short
_ROWS_AT_ONCE = 4  # of logits in float64, which then stay in a CPU's cache


def probe_length(weights_per_token: int) -> int:
    return min(_FEWEST_TOKENS + round(_TOKEN_WEIGHTS / max(weights_per_token, 1)), _MAX_TOKENS)


@dataclass(frozen=True)
class Rounding:
    layer_dtypes: tuple[str, ...]  # of the caches
    arithmetic: Arithmetic


def input_dtype(arithmetic: Arithmetic, weights: Weights) -> str:
    """For weights that do not take int8, int16 is the most that a kernel rounds."""
    dtype: str = getattr(arithmetic, weights.kind)
    return "int16" if dtype == "int8" and not weights.takes_int8 else dtype


def _mean_kl(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Infinite if the logits are not finite."""
    total = 0.0
    for rows in zip(logits.split(_ROWS_AT_ONCE), expected.split(_ROWS_AT_ONCE), strict=True):
        own, exact = (each.contiguous().log_softmax(-1, dtype=torch.float64) for each in rows)
        # A model may rule a token out with -inf.
        total += float((exact - own).masked_fill_(own == exact, 0).mul_(exact.exp_()).sum())
    return math.inf if math.isnan(total) else max(total / len(logits), 0)


class Probe:
    def __init__(
        self,
        module: ir.Operation,
        ids: list[int],
        read_parameter: Callable[[str], torch.Tensor],
        projections: Mapping[ir.Operation, Weights],
        cache_types: tuple[str, ...],
    ) -> None:
        self._logits_of = partial(logits_of, module, ids, read_parameter)
        self._projections, self._cache_types = projections, cache_types
        self._has_experts = bool(ops_in(decoder_function(module), EXPERT_LINEAR))
        self._expected: Any = None
        self._losses: dict[Rounding, float] = {}
        # For each layer and type, the squared error of the layer's own result, relative to how that varies
        # from token to token. It ranks the layers, where a loss for each would take a run for each.
        self.errors: list[dict[str, float]] = []

    def measure(self, *roundings: Rounding) -> None:
        """In one run, which reads the weights once. The first also fills `errors`."""
        if not (new := [each for each in dict.fromkeys(roundings) if each not in self._losses]):
            return
        runs = [
            (each, factor) for each in new for factor in (1, *[_MAGNIFICATION] * self._hides_routing(each))
        ]
        variants = [self._variant(*run) for run in runs]
        if self._expected is None:
            self._expected, *found = self._logits_of([Variant(self._attend_exactly), *variants])
        else:
            found = self._logits_of(variants)
        for (each, factor), own in zip(runs, found, strict=True):
            loss = _mean_kl(own, self._expected)
            if factor == 1:
                self._losses[each] = loss
            elif math.isfinite(loss):
                plain = self._losses[each]
                self._losses[each] = plain + _ROUTING_MARGIN * max(loss / factor - factor * plain, 0)

    def loss(self, rounding: Rounding) -> float:
        """The mean KL from the exact model."""
        if set(rounding.layer_dtypes) == {"f32"} and rounding.arithmetic == Arithmetic():
            return 0.0
        self.measure(rounding)
        return self._losses[rounding]

    @property
    def is_finite(self) -> bool:
        return bool(self._expected.amax(-1).isfinite().all())

    def _hides_routing(self, rounding: Rounding) -> bool:
        """In int8, changes of experts are common enough to be seen."""
        return self._has_experts and "int8" not in (*rounding.layer_dtypes, *astuple(rounding.arithmetic))

    def _variant(self, rounding: Rounding, factor: int) -> Variant:
        """With each rounding error multiplied by `factor`."""
        attend_to = attend_in_int16 if rounding.arithmetic.attention == "int16" else attend
        round_once = lru_cache(maxsize=1)(round_input)  # projections in a row often share their input

        def attend_rounded(
            layer: int, attention: Attention, query: Any, key: Any, value: Any, sinks: Any
        ) -> Any:
            dtype = rounding.layer_dtypes[layer]
            rounded = attend_to(attention, query, as_cached(key, dtype), as_cached(value, dtype), sinks)
            return (
                rounded if factor == 1 else attend(attention, query, key, value, sinks).lerp(rounded, factor)
            )

        def projection_input(op: ir.Operation, rows: torch.Tensor) -> torch.Tensor:
            if (weights := self._projections.get(op)) is None:
                return rows
            rounded = round_once(rows, weights, input_dtype(rounding.arithmetic, weights))
            return rounded if factor == 1 else rows.lerp(rounded, factor)

        return Variant(attend_rounded, projection_input)

    def _attend_exactly(
        self, layer: int, attention: Attention, query: Any, key: Any, value: Any, sinks: Any
    ) -> Any:
        exact = attend(attention, query, key, value, sinks)
        spread = float((exact - exact.mean(2, keepdim=True)).double().square().sum()) or 1.0
        absmax, errors = float(max(key.abs().max(), value.abs().max())), {"f32": 0.0}
        for dtype in set(self._cache_types) - {"f32"}:
            rounded = attend(attention, query, as_cached(key, dtype), as_cached(value, dtype), sinks)
            error = (rounded - exact).double().square().sum()
            has_room = absmax * _HEADROOM < OVERFLOWS.get(dtype, math.inf) and error.isfinite()
            errors[dtype] = float(error) / spread if has_room else math.inf
        if attention.reads_layer is None:
            self.errors.append(errors)
        else:
            self.errors[layer] = {dtype: error + errors[dtype] for dtype, error in self.errors[layer].items()}
        return exact
