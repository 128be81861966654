"""Measures what rounding the cache costs a model, and widens the layers that do not bear it.

The module's own IR is run in PyTorch on a short text, with exact keys and values and with rounded ones. So
what is rounded is what the cache will hold, for any model and any target.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from iree.compiler import ir

from kvpass.bench.comparison import compare
from kvpass.cache_types import KL_BOUNDS, OVERFLOWS, WIDER_TYPES, decode, encode, narrowest_type
from kvpass.ir.attention import Attention, attention_ops
from kvpass.ir.interpret import attend, logits_of

log = logging.getLogger(__name__)

_SHARE_OF_BOUND = 1 / 2  # other texts, and longer ones, may lose more than the probe's
_HEADROOM = 8  # they also have larger keys and values
# The probe's time grows with tokens times weights, and the rest of an export's with the weights alone.
_FEWEST_TOKENS, _MOST_TOKENS, _TOKEN_WEIGHTS = 48, 192, 2e10


def probe_length(weights_per_token: int) -> int:
    return min(_FEWEST_TOKENS + round(_TOKEN_WEIGHTS / max(weights_per_token, 1)), _MOST_TOKENS)


def _rounded(heads: torch.Tensor, dtype: str) -> torch.Tensor:
    return torch.from_numpy(decode(encode(heads.contiguous().numpy(), dtype)))


def _attend_rounded(dtype: str, attention: Attention, query: Any, key: Any, value: Any, sinks: Any) -> Any:
    return attend(attention, query, _rounded(key, dtype), _rounded(value, dtype), sinks)


class _Probe:
    def __init__(
        self,
        module: ir.Operation,
        ids: list[int],
        read: Callable[[str], torch.Tensor],
        types: tuple[str, ...],
    ) -> None:
        self._logits_of, self._types = partial(logits_of, module, ids, read), types
        self._expected: Any = None
        # For each layer and type, the squared error of the layer's own result, relative to how that varies
        # from token to token. It ranks the layers, where a loss for each would take a run for each.
        self.errors: list[dict[str, float]] = []

    def loss(self, dtypes: list[str]) -> float:
        """The mean KL with these types of cache. The first call also fills `errors`."""

        def rounding(layer: int, *inputs: Any) -> Any:
            return _attend_rounded(dtypes[layer], *inputs)

        if self._expected is None:
            self._expected, logits = self._logits_of([self._attend_exactly, rounding])
        else:
            (logits,) = self._logits_of([rounding])
        loss = compare(logits.numpy(), self._expected.numpy()).mean_kl
        return math.inf if math.isnan(loss) else loss

    @property
    def is_finite(self) -> bool:
        return bool(self._expected.amax(-1).isfinite().all())

    def _attend_exactly(
        self, layer: int, attention: Attention, query: Any, key: Any, value: Any, sinks: Any
    ) -> Any:
        exact = attend(attention, query, key, value, sinks)
        spread = float((exact - exact.mean(2, keepdim=True)).double().square().sum()) or 1.0
        peak, errors = float(max(key.abs().max(), value.abs().max())), {"f32": 0.0}
        for dtype in set(self._types) - {"f32"}:
            error = (
                (_attend_rounded(dtype, attention, query, key, value, sinks) - exact).double().square().sum()
            )
            has_room = peak * _HEADROOM < OVERFLOWS.get(dtype, math.inf) and error.isfinite()
            errors[dtype] = float(error) / spread if has_room else math.inf
        self.errors.append(errors)
        return exact


def _widen(probe: _Probe, dtypes: list[str], ladder: tuple[str, ...], kept_share: float) -> list[str]:
    """The worst layers first, until at most that share of their errors is left, and all have headroom."""
    dtypes = list(dtypes)
    errors = [each[dtype] for each, dtype in zip(probe.errors, dtypes, strict=True)]
    allowed = kept_share * sum(errors) if math.isfinite(sum(errors)) else math.inf
    if not any(errors):  # the ranking does not explain the loss
        return [ladder[-1]] * len(dtypes)
    while sum(errors) > allowed or math.inf in errors:
        worst = errors.index(max(errors))
        dtypes[worst] = ladder[ladder.index(dtypes[worst]) + 1]
        errors[worst] = probe.errors[worst][dtypes[worst]]
    return dtypes


def _describe(dtypes: list[str], narrowest: str) -> str:
    wider = [
        f"{dtype} in layer{'s' * (dtypes.count(dtype) > 1)} "
        + ", ".join(str(layer) for layer, each in enumerate(dtypes) if each == dtype)
        for dtype in sorted(set(dtypes) - {narrowest})
    ]
    if not wider:
        return f"{narrowest} in all layers"
    others = f", and {narrowest} in the others" if narrowest in dtypes else ""
    return f"{'; '.join(wider)}, where {narrowest} loses too much{others}"


@dataclass(frozen=True)
class CachePrecision:
    layer_dtypes: tuple[str, ...]
    warnings: tuple[str, ...] = ()


def choose_cache_types(
    module: ir.Operation, kv_dtype: str, ids: list[int], read_parameter: Callable[[str], torch.Tensor]
) -> CachePrecision:
    """Marks each attention op that needs a wider type. A float type that the user named is only measured."""
    narrowest, ops = narrowest_type(kv_dtype), attention_ops(module)
    dtypes, ladder = [narrowest] * len(ops), WIDER_TYPES.get(kv_dtype, (kv_dtype,))
    if kv_dtype == "f32":
        return CachePrecision(tuple(dtypes))
    probe, bound = _Probe(module, ids, read_parameter, ladder), KL_BOUNDS[narrowest]
    loss, warnings = probe.loss(dtypes), []
    if not probe.is_finite:
        warnings.append("even with an exact cache, the model's logits for a sample text are not finite")
    elif len(ladder) > 1:
        goal = aim = bound * _SHARE_OF_BOUND
        while set(dtypes) != {"f32"} and (
            loss > goal or math.inf in (each[dtype] for each, dtype in zip(probe.errors, dtypes, strict=True))
        ):
            aim /= 2  # the errors only estimate the loss, and each further try takes a run
            dtypes = _widen(probe, dtypes, ladder, min(aim / loss, 1) if loss else 1)
            loss = 0.0 if set(dtypes) == {"f32"} else probe.loss(dtypes)
    elif loss > bound:
        found = (
            "overflows"
            if loss == math.inf
            else f"loses a mean KL of {loss:.1e}, over its bound of {bound:.0e},"
        )
        warnings.append(
            f"a cache in {kv_dtype} {found} on a sample text; --kv-dtype auto widens it where needed"
        )
    log.info("cache type: %s; mean KL %.1e on %d tokens", _describe(dtypes, narrowest), loss, len(ids))
    for op, dtype in zip(ops, dtypes, strict=True):
        if dtype != narrowest:
            replace(Attention.read(op), cache_dtype=dtype).replace(op)
    return CachePrecision(tuple(dtypes), tuple(warnings))
