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
from kvpass.exporter.projections import Weights, output_head, roundable_projections
from kvpass.ir.attention import cache_owners, decoder_function
from kvpass.ir.experts import PROJECTIONS
from kvpass.ir.graph import ops_in
from kvpass.ir.parameters import parameter_keys
from kvpass.targets.arithmetic import Arithmetic

log = logging.getLogger(__name__)

_SHARE_OF_BOUND = 1 / 2  # other texts, and longer ones, may lose more than the probe's
_KINDS = {
    "floats": "float weights",
    "int8": "int8 weights",
    "int4": "4-bit weights",
    "attention": "attention",
}


@dataclass(frozen=True)
class Precision:
    layer_dtypes: tuple[str, ...]
    arithmetic: Arithmetic
    activations: str  # what the inputs of most projections are rounded to
    head_keys: frozenset[str]  # the output head's parameters, which never meet int8
    warnings: tuple[str, ...]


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


def _excess(loss: float, kv_dtype: str, bound: float) -> str:
    """The warning for a loss that the user's options left no way to avoid."""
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


def _choose_int8(
    probe: Probe, wide: Rounding, kinds: list[str], is_asked: bool
) -> tuple[Rounding, list[str]]:
    """And any warning."""
    narrow = _with(wide, kinds, "int8")
    loss = probe.loss(narrow)
    log.info("with activations in int8, the mean KL is %.1e", loss)
    if not is_asked:
        return narrow if loss <= INT8_KL_BOUND * _SHARE_OF_BOUND else wide, []
    warning = (
        f"activations in int8 lose a mean KL of {loss:.1e}, over their bound of {INT8_KL_BOUND:.0e}, "
        "on a sample text; --activations auto avoids them where needed"
    )
    return narrow, [warning] if loss > INT8_KL_BOUND else []


def _choose(
    probe: Probe, wide: Rounding, in_int8: list[str], options: ExportOptions, tokens: int
) -> tuple[Rounding, list[str]]:
    """And the warnings."""
    kv_dtype, fastest, asks_int8 = (
        options.placement.kv_dtype,
        _with(wide, in_int8, "int8"),
        options.activations == "int8",
    )
    probe.measure(wide, fastest)
    if not probe.is_finite:
        warning = "even with an exact cache, the model's logits for a sample text are not finite"
        return fastest if asks_int8 else wide, [warning]
    narrowest = narrowest_type(kv_dtype)
    bound = KL_BOUNDS.get(narrowest, ROUNDED_KL_BOUND)
    chosen = _choose_16_bits(probe, wide, options, bound)
    loss, cache = probe.loss(chosen), describe_cache_types(chosen.layer_dtypes, narrowest)
    log.info("cache type: %s; mean KL %.1e on %d tokens", cache, loss, tokens)
    warnings = [_excess(loss, kv_dtype, bound)] if loss > bound else []
    if not in_int8:
        return chosen, warnings
    chosen, more = _choose_int8(probe, chosen, in_int8, asks_int8)
    return chosen, warnings + more


def _most_used(
    module: ir.Operation, projections: Collection[Weights], chosen: Arithmetic, wide: Arithmetic
) -> str:
    used = Counter(
        getattr(wide if getattr(chosen, each.kind) == "int8" and not each.takes_int8 else chosen, each.kind)
        for each in projections
    )
    # Those that are never rounded, such as FP8's.
    used["f32"] += max(len(ops_in(decoder_function(module), *PROJECTIONS)) - len(projections), 0)
    return str(max(used, key=used.__getitem__))


def choose_precision(
    module: ir.Operation,
    options: ExportOptions,
    ids: list[int],
    read_stored: Callable[[str], torch.Tensor],
    read_original: Callable[[str], torch.Tensor],
) -> Precision:
    """Marks each attention op that needs a wider cache. A type that the user named is only measured."""
    kv_dtype, projections = (
        options.placement.kv_dtype,
        roundable_projections(module, options.target, read_stored),
    )
    narrowest, (wide, in_int8) = narrowest_type(kv_dtype), _allowed(options, projections.values())
    chosen, warnings = Rounding((narrowest,) * len(cache_owners(module)), wide), list[str]()
    fastest = _with(chosen, in_int8, "int8").arithmetic
    if kv_dtype != "f32" or fastest != Arithmetic():
        probe = Probe(module, ids, read_original, projections, WIDER_TYPES.get(kv_dtype, (kv_dtype,)))
        chosen, warnings = _choose(probe, chosen, in_int8, options, len(ids))
    log.info("activations: %s", _describe(chosen.arithmetic, fastest))
    mark_wider_layers(module, chosen.layer_dtypes, narrowest)
    activations = _most_used(module, projections.values(), chosen.arithmetic, wide)
    head_keys = parameter_keys([output_head(module).operands[1]])
    return Precision(chosen.layer_dtypes, chosen.arithmetic, activations, head_keys, tuple(warnings))
