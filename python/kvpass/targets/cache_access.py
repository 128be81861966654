"""The entry points that copy a sequence's cache out and in, and the description of what they copy."""

import re
from math import prod

from iree.compiler import ir

from kvpass.artifact.manifest import CacheTensor
from kvpass.ir.devices import affinity
from kvpass.ir.graph import ops_in
from kvpass.ir.symbols import CACHE_DEVICE, append_symbols, render, symbol_name
from kvpass.planning.cache import cache_capacity, stored_width, tokens_kept
from kvpass.planning.footprint import place_layer
from kvpass.planning.plan import Plan

# The kernels keep keys and values in one tensor, and generated code keeps them apart.
_NAME = re.compile(r"cache\.(?P<layer>\d+)(?:\.(?P<part>keys|values))?(?:\.d\d+)?")


def _describe(declaration: ir.Operation, plan: Plan) -> CacheTensor:
    name = _NAME.fullmatch(symbol_name(declaration) or "")
    assert name is not None
    number, device = int(name["layer"]), declaration.attributes[CACHE_DEVICE].value
    layer, placement = plan.cached_layers[number], plan.placement
    shard = place_layer(layer, placement)[device]
    widths = {"keys": layer.key_width, "values": layer.value_width}
    widths = {"keys": layer.head_elements} if layer.latent else widths
    widths = {part: stored_width(width, plan.layer_dtypes[number]) for part, width in widths.items()}
    is_ring = tokens_kept(plan.context, layer.window) < plan.context
    tensor = CacheTensor(
        layer=number,
        device=device,
        layout="rows" if name["part"] else "panels",
        widths={name["part"]: widths[name["part"]]} if name["part"] else widths,
        kv_heads=[head // placement.kv_repeat for head in shard.kv_heads],
        capacity=cache_capacity(plan.context, layer.window, shard.token_parts),
        token_part=shard.token_part,
        token_parts=shard.token_parts,
        ring_window=(layer.window or 0) if is_ring else 0,
        dtype=plan.layer_dtypes[number],
    )
    assert placement.max_sequences * tensor.elements == prod(declaration.attributes["type"].value.shape)
    return tensor


def add_cache_access(module: ir.Operation, plan: Plan) -> list[CacheTensor]:
    """Gives the module's cache tensors, in the order that `read_cache` and `write_cache` number them."""
    found = [(_describe(op, plan), op) for op in ops_in(module) if CACHE_DEVICE in op.attributes]
    found.sort(key=lambda pair: (pair[0].layer, pair[0].device, list(pair[0].widths)))
    slots, caches = plan.placement.max_sequences, []
    for tensor, declaration in found:
        whole = declaration.attributes["type"].value
        part = ir.RankedTensorType.get([whole.shape[0] // slots, *whole.shape[1:]], whole.element_type)
        device = affinity(tensor.device) if plan.placement.devices > 1 else None
        rows = ir.RankedTensorType.get(
            [ir.ShapedType.get_dynamic_size(), *whole.shape[1:]], whole.element_type
        )
        caches.append(
            {"symbol": symbol_name(declaration), "whole": whole, "part": part, "rows": rows, "device": device}
        )
    append_symbols(module, render(__package__, "cache_access.mlir.j2", caches=caches, slots=slots))
    return [tensor for tensor, _ in found]
