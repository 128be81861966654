"""Writes attention that has no cache out in torch ops again.

    kvpass.attention(%q, %k, %v, %indices) {causal}    =>    softmax(mask(%q x %k^T * scale)) x %v

Keys and values are expanded to one head for each query head.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.attention import Attention, attention_ops
from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import produced_by, replace_op
from kvpass.ir.tensors import DYNAMIC, TensorType, type_of


def _check(op: ir.Operation) -> None:
    attention = Attention.read(op)
    if attention.token_parts > 1 or attention.returns_lse:
        raise RefusalError(op, "attention that is split by tokens needs a cache; run inject-kv-cache first")
    if attention.indices is not None and produced_by(attention.indices, "aten.index_select"):
        raise RefusalError(op, "attention for only some rows needs a cache; run inject-kv-cache first")


def _distances(builder: Builder, attention: Attention) -> ir.Value:
    """[query, key]: how many tokens before the query the key is."""
    indices = attention.indices
    if indices is None:
        size = builder.create(
            "torch.aten.size.int", [ir.Type.parse("!torch.int")], [attention.query, builder.value(2)]
        )
        indices = builder.aten("arange", TensorType((DYNAMIC,), "si64"), size.result, None, None, None, None)
    return builder.pointwise("sub.Tensor", builder.view(indices, (DYNAMIC, 1)), indices, 1)


def _lower(op: ir.Operation) -> None:
    attention, builder = Attention.read(op), Builder(op)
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
            alibi = builder.pointwise("mul.Tensor", builder.convert(distance, "f32"), slopes)
            scores = builder.pointwise("sub.Tensor", scores, alibi, 1)
    if attention.mask is not None and type_of(attention.mask).dtype == "i1":
        visible.append(attention.mask)
    elif attention.mask is not None:
        scores = builder.add(scores, attention.mask)
    for mask in visible:
        scores = builder.aten("where.ScalarOther", square, mask, scores, float("-inf"))
    weights = builder.aten("softmax.int", square, scores, -1, None)
    output = builder.aten("matmul", attention.result_types[0], weights, value)
    if attention.sinks is not None:  # a sink adds to the softmax's denominator, and has no value
        column, sinks = square.with_size(3, 1), builder.view(attention.sinks, (attention.query_heads, 1, 1))
        relative = builder.pointwise("exp", builder.pointwise("sub.Tensor", scores, sinks, 1))
        total = builder.aten("sum.dim_IntList", column, relative, [-1], True, None)
        sinks_share = builder.pointwise("reciprocal", builder.pointwise("add.Scalar", total, 1, 1))
        output = builder.pointwise("mul.Tensor", output, builder.pointwise("rsub.Scalar", sinks_share, 1, 1))
    replace_op(op, output)


@dataclass(frozen=True)
class LowerUncachedAttention:
    name: ClassVar[str] = "lower-uncached-attention"

    def run(self, module: ir.Operation) -> None:
        ops = [op for op in attention_ops(module) if Attention.read(op).cache is None]
        for op in ops:
            _check(op)
        for op in ops:
            _lower(op)
