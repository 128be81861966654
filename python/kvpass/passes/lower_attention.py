"""Turns what is left of our own ops into IR that stock `iree-compile` takes for any target.

    kvpass.write_cache          =>    two mutable globals of pages, and a scatter into each
    kvpass.attention {cache}    =>    linalg that reads those, by the page table
    kvpass.attention            =>    matmul, softmax, matmul
    a recurrent op              =>    a mutable global of states, and a dispatch of plain loops
    kvpass.parameter            =>    a global that loads from the parameter archive

`lower_caches`, `lower_state`, `lower_experts` and `lower_devices` each have one part.
"""

import logging
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.artifact.manifest import PARAMETER_SCOPE
from kvpass.ir.attention import Attention, attention_ops
from kvpass.ir.builder import Builder, device_of
from kvpass.ir.devices import ALL_GATHER, device_name, result_devices
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import functions, ops_in, produced_by, replace_op
from kvpass.ir.parameters import PARAMETER, key_of
from kvpass.ir.symbols import declare_global, load_global
from kvpass.ir.tensors import DYNAMIC, TensorType, type_of
from kvpass.passes.lower_caches import lower_caches
from kvpass.passes.lower_devices import lower_devices
from kvpass.passes.lower_experts import lower_experts
from kvpass.passes.lower_state import lower_state

log = logging.getLogger(__name__)


def _lower_uncached(op: ir.Operation) -> None:
    attention, builder = Attention.read(op), Builder(op)
    if attention.token_parts > 1 or attention.returns_lse:
        raise RefusalError(op, "attention that is split by tokens needs a cache; run inject-kv-cache first")
    if attention.indices is not None and produced_by(attention.indices, "aten.index_select"):
        raise RefusalError(op, "attention for only some rows needs a cache; run inject-kv-cache first")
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
        if attention.chunked:
            into_chunk = builder.pointwise(
                "remainder.Scalar", builder.view(attention.indices, (DYNAMIC, 1)), attention.window
            )
            visible.append(builder.pointwise("le.Tensor", distance, into_chunk, dtype="i1"))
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


def _lower_gathers(function: ir.Operation) -> None:
    for op in ops_in(function, ALL_GATHER):
        axis, pieces = op.attributes["axis"].value, list(op.operands)
        replace_op(op, *(Builder(op, device).cat(pieces, axis) for device in result_devices(op)))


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
        lower_caches(module)
        lower_state(module)
        for op in attention_ops(module):
            _lower_uncached(op)
        lower_experts(module)
        _lower_parameters(module)
        for function in functions(module):
            _lower_gathers(function)
            lower_devices(function)
        log.debug("%s: %d attention blocks lowered to generated code", self.name, len(ops))
