"""Holds the config's reading against the traced IR. The trace decides, and each difference is reported."""

from dataclasses import asdict, replace
from itertools import groupby

from iree.compiler import ir

from kvpass.ir.attention import Attention, cache_owners
from kvpass.ir.builder import device_of
from kvpass.ir.cache import write_ops
from kvpass.ir.recurrent import read_recurrent, recurrent_ops
from kvpass.planning.layer_shape import CachedLayer
from kvpass.planning.plan import Plan


def _warning(said: str, seen: object) -> str:
    return f"by the config, {said}, but the trace has {seen}; the cache follows the trace, not `kvpass plan`"


def _layers_have(indices: list[int]) -> str:
    return f"layer {indices[0]} has" if len(indices) == 1 else f"layers {', '.join(map(str, indices))} have"


def _traced_layer(attention: Attention, index: int) -> CachedLayer:
    # The plan counts a latent and its RoPE part; the op's key is both, and its value the latent.
    key, value = attention.key_width, attention.value_width
    widths = (value, key - value) if attention.latent else (key, value)
    heads = attention.query_heads, attention.kv_heads
    return CachedLayer(*heads, *widths, attention.window, attention.latent, attention.chunked, index)


def _difference(planned: CachedLayer, traced: CachedLayer, longest_context: int) -> tuple[str, str]:
    """What each says, where they differ. A window that is never reached may or may not show in the mask."""
    said = [
        asdict(
            layer if 0 < (layer.window or 0) < longest_context else replace(layer, window=None, chunked=False)
        )
        for layer in (planned, traced)
    ]
    first, second = (
        " and ".join(
            f"{fact.replace('_', ' ').replace('kv', 'KV')} {str(value).lower()}"
            for fact, value in each.items()
            if said[0][fact] != said[1][fact]
        )
        for each in said
    )
    return first, second


def with_traced_layers(module: ir.Operation, plan: Plan, longest_context: int) -> tuple[Plan, list[str]]:
    """Before any heads are copied."""
    owners, planned = [Attention.read(op) for op in cache_owners(module)], plan.cached_layers
    if len(owners) != len(planned):
        warning = _warning(f"the layers with a KV cache number {len(planned)}", len(owners))
        return plan.with_layers([_traced_layer(each, index) for index, each in enumerate(owners)]), [warning]
    traced = [_traced_layer(each, layer.index) for each, layer in zip(owners, planned, strict=True)]
    found = sorted(
        (_difference(*pair, longest_context), pair[0].index) for pair in zip(planned, traced, strict=True)
    )
    return plan.with_layers(traced), [
        _warning(f"{_layers_have([index for _, index in layers])} {said}", seen)
        for (said, seen), layers in groupby(found, lambda each: each[0])
        if said
    ]


def with_traced_state(module: ir.Operation, plan: Plan) -> tuple[Plan, list[str]]:
    """After sharding."""
    ops, sizes = recurrent_ops(module), [0] * plan.placement.devices
    for op in ops:
        sizes[device_of(op) or 0] += read_recurrent(op).state.page_bytes
    if (traced := tuple(sizes) if ops else ()) == plan.state_bytes:
        return plan, []
    said, seen = (" + ".join(f"{size:,}" for size in each) or 0 for each in (plan.state_bytes, traced))
    warning = _warning(f"a sequence's recurrent state takes {said} bytes", seen)
    return replace(plan, state_bytes=traced), [warning]


def with_traced_stages(module: ir.Operation, plan: Plan) -> tuple[Plan, list[str]]:
    """Once there are caches. Split by layers, each layer has one."""
    traced = tuple(device_of(op) or 0 for op in write_ops(module))
    if not plan.cache_devices or traced == plan.cache_devices:
        return plan, []
    said, seen = (
        " + ".join(str(each.count(device)) for device in range(plan.placement.devices))
        for each in (plan.cache_devices, traced)
    )
    return replace(plan, cache_devices=traced), [_warning(f"the devices have {said} caches", seen)]
