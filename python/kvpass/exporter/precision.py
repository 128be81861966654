"""Chooses the caches' types and the kernels' arithmetic: the narrowest that the probe allows.

The bound of the cache's type covers the cache and 16-bit arithmetic together. Inputs in int8 have a bound of
their own, and are judged last, as their loss would hide the others'.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace

import torch
from iree.compiler import ir

from kvpass.bench.comparison import INT8_KL_BOUND, ROUNDED_KL_BOUND
from kvpass.cache_types import KL_BOUNDS, WIDER_TYPES, narrowest_type
from kvpass.exporter.cache_precision import describe_cache_types, mark_wider_layers, widen_caches
from kvpass.exporter.options import ExportOptions
from kvpass.exporter.probe import Probe, Rounding, input_dtype
from kvpass.exporter.projections import Weights, roundable_projections
from kvpass.ir.attention import attention_ops
from kvpass.targets.arithmetic import Arithmetic

log = logging.getLogger(__name__)

_SHARE_OF_BOUND = 1 / 2  # other texts, and longer ones, may lose more than the probe's
_INT8_GOAL = 3.5e-3
_KINDS = {"floats": "float weights", "int8": "int8 weights", "int4": "int4 weights", "attention": "attention"}


@dataclass(frozen=True)
class Precision:
    layer_dtypes: tuple[str, ...]
    arithmetic: Arithmetic
    activations: str  # what the inputs of most projections are rounded to
    warnings: tuple[str, ...] = ()


def _allowed(options: ExportOptions, weights: Collection[Weights]) -> tuple[Arithmetic, list[str]]:
    """The fastest 16-bit arithmetic, and the kinds of weights that may meet int8. What is unused is f32."""
    if not options.kernels or options.activations == "f32":
        return Arithmetic(), []
    fastest, kinds = options.target.fastest_arithmetic, {"attention", *(each.kind for each in weights)}
    if options.placement.kv_dtype == "f32":
        kinds -= {"floats", "attention"}
    in_int8 = {each.kind for each in weights if input_dtype(fastest, each) == "int8"}
    wide = Arithmetic(**{kind: getattr(fastest.without_int8(), kind) for kind in kinds})
    return wide, [] if options.activations == "int16" else sorted(in_int8)


def _with(rounding: Rounding, kinds: Collection[str], dtype: str) -> Rounding:
    return replace(rounding, arithmetic=replace(rounding.arithmetic, **dict.fromkeys(kinds, dtype)))


def _choose_16_bits(probe: Probe, rounding: Rounding, options: ExportOptions, bound: float) -> Rounding:
    """Arithmetic is given up only for a loss of its own. The rest is the cache's to mend."""
    goal, ladder = bound * _SHARE_OF_BOUND, WIDER_TYPES.get(options.placement.kv_dtype)
    steps = [["attention"], ["floats"], [] if options.activations == "int16" else ["int8", "int4"]]
    if probe.loss(rounding) > goal:
        exact_caches = ("f32",) * len(rounding.layer_dtypes)
        for kinds in steps:
            if probe.loss(replace(rounding, layer_dtypes=exact_caches)) <= goal / 2:
                break
            rounding = _with(rounding, kinds, "f32")
    if ladder:
        return widen_caches(probe, rounding, ladder, goal)
    # A named type cannot be widened, and may leave the arithmetic no room.
    exact = _with(rounding, [kind for kinds in steps for kind in kinds], "f32")
    return exact if probe.loss(rounding) > bound and probe.loss(exact) <= bound else rounding


def _excess(probe: Probe, rounding: Rounding, kv_dtype: str, bound: float) -> str:
    """The warning for a loss that the user's options left no way to avoid."""
    loss = probe.loss(rounding)
    found = (
        "overflows" if loss == math.inf else f"loses a mean KL of {loss:.1e}, over its bound of {bound:.0e},"
    )
    if kv_dtype in WIDER_TYPES or kv_dtype == "f32":
        return f"arithmetic in int16 {found} on a sample text; --activations auto avoids it where needed"
    return f"a cache in {kv_dtype} {found} on a sample text; --kv-dtype auto widens it where needed"


def _describe(chosen: Arithmetic, fastest: Arithmetic) -> str:
    parts = [
        f"{dtype} for {_KINDS[kind]}" + (f" ({narrow} loses too much)" if dtype != narrow else "")
        for kind, dtype in asdict(chosen).items()
        if (narrow := getattr(fastest, kind)) != "f32"
    ]
    return ", ".join(parts) or "f32"


def choose_precision(
    module: ir.Operation,
    options: ExportOptions,
    ids: list[int],
    read_stored: Callable[[str], torch.Tensor],
    read_original: Callable[[str], torch.Tensor],
) -> Precision:
    """Marks each attention op that needs a wider cache. A type that the user named is only measured."""
    kv_dtype, projections = options.placement.kv_dtype, roundable_projections(module, read_stored)
    narrowest, (wide, in_int8) = narrowest_type(kv_dtype), _allowed(options, projections.values())
    chosen = Rounding((narrowest,) * len(attention_ops(module)), wide)
    fastest, warnings = _with(chosen, in_int8, "int8"), []

    has_choices = kv_dtype != "f32" or (fastest.arithmetic != Arithmetic() and options.activations != "int16")
    if has_choices:
        probe = Probe(module, ids, read_original, projections, WIDER_TYPES.get(kv_dtype, (kv_dtype,)))
        probe.measure(chosen, fastest)
        bound = KL_BOUNDS.get(narrowest, ROUNDED_KL_BOUND)
        if not probe.is_finite:
            warnings.append("even with an exact cache, the model's logits for a sample text are not finite")
            chosen = fastest if options.activations == "int8" else chosen
        else:
            chosen = _choose_16_bits(probe, chosen, options, bound)
            if probe.loss(chosen) > bound:
                warnings.append(_excess(probe, chosen, kv_dtype, bound))
        cache = describe_cache_types(chosen.layer_dtypes, narrowest)
        log.info("cache type: %s; mean KL %.1e on %d tokens", cache, probe.loss(chosen), len(ids))
        measured = ""
        if in_int8 and probe.is_finite:
            narrow = _with(chosen, in_int8, "int8")
            added = max(probe.loss(narrow) - probe.loss(chosen), 0)
            measured = f"; int8 adds a mean KL of {added:.1e}"
            if options.activations == "int8" or added <= _INT8_GOAL:
                chosen = narrow
            if options.activations == "int8" and added > INT8_KL_BOUND:
                warnings.append(
                    f"activations in int8 lose a mean KL of {added:.1e}, over their bound of "
                    f"{INT8_KL_BOUND:.0e}, on a sample text; --activations auto avoids them where needed"
                )
        log.info("arithmetic: %s%s", _describe(chosen.arithmetic, fastest.arithmetic), measured)

    mark_wider_layers(module, chosen.layer_dtypes, narrowest)
    used = Counter(
        getattr(chosen.arithmetic if each.takes_int8 or not each.group else wide, each.kind)
        for each in projections.values()
    )
    return Precision(
        chosen.layer_dtypes,
        chosen.arithmetic,
        max(used, key=used.__getitem__, default="f32"),
        tuple(warnings),
    )
