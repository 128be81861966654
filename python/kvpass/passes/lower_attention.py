"""Turns what is left of our own ops into IR that stock `iree-compile` takes for any target.

    kvpass.attention {cache}    =>    two mutable globals, a scatter into each, and linalg that reads them
    kvpass.attention            =>    matmul, softmax, matmul
    kvpass.parameter            =>    a global that loads from the parameter archive

`lower_experts` and `lower_devices` do the same for a mixture's op, and for those of a sharded module.
"""

import logging
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

from iree.compiler import ir

from kvpass.artifact.manifest import PARAMETER_SCOPE
from kvpass.cache_types import OVERFLOWS, SCALED_COLUMNS
from kvpass.ir.attention import Attention, attention_ops
from kvpass.ir.builder import Builder, device_of
from kvpass.ir.devices import device_name
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import functions, ops_in, replace_op
from kvpass.ir.parameters import PARAMETER, key_of
from kvpass.ir.symbols import append_symbols, declare_cache, declare_global, load_global, render, store_global
from kvpass.ir.tensors import DYNAMIC, TensorType, type_of
from kvpass.passes.lower_devices import lower_devices
from kvpass.passes.lower_experts import lower_experts
from kvpass.planning.cache import stored_width

log = logging.getLogger(__name__)


def _kv_head_of_h(head_map: tuple[int, ...]) -> str:
    """The head map as an affine expression of h, which needs no table on the device."""
    heads, group = len(head_map), head_map.count(0)
    if all(kv_head == head // group for head, kv_head in enumerate(head_map)):
        return f"h floordiv {group}"
    starts = [head for head, (before, own) in enumerate(pairwise(head_map), 1) if before != own]
    return " + ".join(f"(h + {heads - start}) floordiv {heads}" for start in starts)


def _lower_cached(module: ir.Operation, op: ir.Operation, callees: dict[str, str]) -> None:
    attention, builder = Attention.read(op), Builder(op)
    assert attention.cache is not None
    cache, widths = attention.cache, attention.cached_widths
    rows = (cache.slots * cache.capacity, attention.kv_heads)
    types = {
        part: TensorType((*rows, stored_width(width, cache.dtype)), cache.element).as_builtin()
        for part, width in widths.items()
    }
    per_head = {"slopes": attention.slopes and builder.floats(attention.slopes), "sinks": attention.sinks}
    per_head = {name: value for name, value in per_head.items() if value is not None}
    names = "query_heads kv_heads key_width value_width scale soft_cap window token_part token_parts"
    options: dict[str, Any] = {name: getattr(attention, name) for name in names.split()}
    options |= {
        "capacity": cache.capacity,
        "ring": cache.ring,
        "dtype": str(types["key"].element_type),
        "scaled": SCALED_COLUMNS,
        "overflow": ir.FloatAttr.get_f32(OVERFLOWS.get(cache.dtype, 0.0)),
        "kv_head_of_h": _kv_head_of_h(attention.head_map),
        "widths": widths,
        "stored_widths": {part: each.shape[-1] for part, each in types.items()},
        "cache_types": {part: str(each) for part, each in types.items()},
        "per_head": list(per_head),
    }
    if str(options) not in callees:
        callee = callees[str(options)] = f"cached_attention_{len(callees)}"
        append_symbols(module, render(__package__, "cached_attention.mlir.j2", name=callee, **options))

    caches = [
        declare_cache(module, f"{cache.name}.{part}s", each, builder.device) for part, each in types.items()
    ]
    stored = [getattr(attention, part) for part in widths]
    inputs = [attention.query, *stored, attention.indices, attention.slots, *per_head.values()]
    output = attention.result_types[0]
    call = builder.create(
        "func.call",
        [*types.values(), output.as_builtin(), output.with_size(3, 1).as_builtin()],
        [*map(builder.to_builtin, inputs), *(load_global(builder, each) for each in caches)],
        {"callee": ir.FlatSymbolRefAttr.get(callees[str(options)])},
    )
    results = list(call.results)
    for declaration, updated in zip(caches, results, strict=False):
        store_global(builder, declaration, updated)
    replace_op(op, *map(builder.from_builtin, results[len(caches) :], attention.result_types))


def _lower_uncached(op: ir.Operation) -> None:
    attention, builder = Attention.read(op), Builder(op)
    if attention.token_parts > 1 or attention.returns_lse:
        raise RefusalError(op, "attention that is split by tokens needs a cache; run inject-kv-cache first")
    key, value = (builder.take(heads, 1, attention.head_map) for heads in (attention.key, attention.value))
    value = builder.take(value, 3, range(attention.value_width))
    square = TensorType((1, attention.query_heads, DYNAMIC, DYNAMIC))
    scores = builder.aten("matmul", square, attention.query, builder.permute(key, [0, 1, 3, 2]))
    scores = builder.pointwise("mul.Scalar", scores, attention.scale / (attention.soft_cap or 1))
    if attention.soft_cap:
        scores = builder.pointwise("mul.Scalar", builder.pointwise("tanh", scores), attention.soft_cap)
    visible = []
    if attention.causal:
        distance = _distances(builder, attention)
        bounds = [("ge.Scalar", 0)] + ([("lt.Scalar", attention.window)] if attention.window else [])
        visible = [builder.pointwise(name, distance, bound, dtype="i1") for name, bound in bounds]
        if attention.slopes:
            slopes = builder.view(builder.floats(attention.slopes), (attention.query_heads, 1, 1))
            losses = builder.pointwise("mul.Tensor", builder.convert(distance, "f32"), slopes)
            scores = builder.pointwise("sub.Tensor", scores, losses, 1)
    if attention.mask is not None and type_of(attention.mask).dtype == "i1":
        visible.append(attention.mask)
    elif attention.mask is not None:
        scores = builder.add(scores, attention.mask)
    for mask in visible:
        scores = builder.aten("where.ScalarOther", square, mask, scores, float("-inf"))
    weights = builder.aten("softmax.int", square, scores, -1, None)
    output = builder.aten("matmul", attention.result_types[0], weights, value)
    if attention.sinks is not None:  # a sink takes its share of the softmax, and gives nothing
        column, sinks = square.with_size(3, 1), builder.view(attention.sinks, (attention.query_heads, 1, 1))
        leads = builder.pointwise("exp", builder.pointwise("sub.Tensor", scores, sinks, 1))
        total = builder.aten("sum.dim_IntList", column, leads, [-1], True, None)
        sinks_share = builder.pointwise("reciprocal", builder.pointwise("add.Scalar", total, 1, 1))
        output = builder.pointwise("mul.Tensor", output, builder.pointwise("rsub.Scalar", sinks_share, 1, 1))
    replace_op(op, output)


def _distances(builder: Builder, attention: Attention) -> ir.Value:
    """[query, key]: how many tokens before the query the key is."""
    indices = attention.indices
    if indices is None:
        size = builder.create(
            "torch.aten.size.int", [ir.Type.parse("!torch.int")], [attention.query, builder.value(2)]
        )
        indices = builder.aten("arange", TensorType((DYNAMIC,), "si64"), size.result, None, None, None, None)
    return builder.pointwise("sub.Tensor", builder.view(indices, (DYNAMIC, 1)), indices, 1)


def _lower_parameters(module: ir.Operation) -> None:
    declared: dict[str, ir.Operation] = {}
    for op in (op for function in functions(module) for op in ops_in(function, PARAMETER)):
        builder, tensor, device = Builder(op), type_of(op.result), device_of(op)
        name = key_of(op) if device is None else f"{key_of(op)}.{device_name(device)}"
        if name not in declared:
            stored = (
                f'#flow.parameter.named<"{PARAMETER_SCOPE}"::{op.attributes["key"]}> : {tensor.as_builtin()}'
            )
            declared[name] = declare_global(
                module, name, ir.Attribute.parse(stored), tensor.as_builtin(), device
            )
        replace_op(op, builder.from_builtin(load_global(builder, declared[name]), tensor))


@dataclass(frozen=True)
class LowerAttention:
    name: ClassVar[str] = "lower-attention"

    def run(self, module: ir.Operation) -> None:
        ops = attention_ops(module)
        callees: dict[str, str] = {}
        for op in ops:
            if Attention.read(op).cache is None:
                _lower_uncached(op)
            else:
                _lower_cached(module, op, callees)
        lower_experts(module)
        _lower_parameters(module)
        for function in functions(module):
            lower_devices(function)
        log.info("%s: %d attention blocks lowered to generated code", self.name, len(ops))
