"""Widens the caches of the layers that a narrow type makes inaccurate."""

import math
from dataclasses import replace

from iree.compiler import ir

from kvpass.exporter.probe import Probe, Rounding
from kvpass.ir.attention import Attention, cache_owners


def _errors(probe: Probe, dtypes: tuple[str, ...]) -> list[float]:
    return [each[dtype] for each, dtype in zip(probe.errors, dtypes, strict=True)]


def _widen(
    probe: Probe, before: tuple[str, ...], ladder: tuple[str, ...], kept_share: float
) -> tuple[str, ...]:
    """The worst layers first, until at most that share of their errors is left, and all have headroom."""
    dtypes, errors = list(before), _errors(probe, before)
    allowed = kept_share * sum(errors) if math.isfinite(sum(errors)) else math.inf
    if not any(errors):  # the ranking does not explain the loss
        return (ladder[-1],) * len(dtypes)
    while sum(errors) > allowed or math.inf in errors:
        worst = errors.index(max(errors))
        dtypes[worst] = ladder[ladder.index(dtypes[worst]) + 1]
        errors[worst] = probe.errors[worst][dtypes[worst]]
    return tuple(dtypes)


def widen_caches(probe: Probe, rounding: Rounding, ladder: tuple[str, ...], goal: float) -> Rounding:
    """Up the ladder of types, until the loss is at most `goal` or every cache is exact."""
    aim = goal
    while set(dtypes := rounding.layer_dtypes) != {"f32"} and (
        (loss := probe.loss(rounding)) > goal or math.inf in _errors(probe, dtypes)
    ):
        aim /= 2  # the errors only estimate the loss, and each further try takes a run
        kept_share = min(aim / loss, 1) if loss else 1
        rounding = replace(rounding, layer_dtypes=_widen(probe, dtypes, ladder, kept_share))
    return rounding


def mark_wider_layers(module: ir.Operation, dtypes: tuple[str, ...], narrowest: str) -> None:
    for op, dtype in zip(cache_owners(module), dtypes, strict=True):
        if dtype != narrowest:
            replace(Attention.read(op), cache_dtype=dtype).replace(op)


def describe_cache_types(dtypes: tuple[str, ...], narrowest: str) -> str:
    wider = [
        f"{dtype} in layer{'s' * (dtypes.count(dtype) > 1)} "
        + ", ".join(str(layer) for layer, each in enumerate(dtypes) if each == dtype)
        for dtype in sorted(set(dtypes) - {narrowest})
    ]
    if not wider:
        return f"{narrowest} in all layers"
    others = f", and {narrowest} in the others" if narrowest in dtypes else ""
    return f"{'; '.join(wider)}, where {narrowest} loses too much{others}"
