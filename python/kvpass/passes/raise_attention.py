"""Turns each way of writing attention into one op on unexpanded keys and values.

    %k9 = view (expand (unsqueeze %k3))
    %v9 = view (expand (unsqueeze %v3))     =>    kvpass.attention(%q, %k3, %v3, %mask)
    sdpa %q, %k9, %v9, %mask                          {head_map = [0, 0, 0, 1, 1, 1, 2, 2, 2], scale = ...}

softmax(%q x %k^T ...) x %v is taken too, with any scaling, soft cap and masks on the scores.
"""

import logging
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from iree.compiler import ir

from kvpass.ir.attention import Attention, attention_ops
from kvpass.ir.axes import KNOWN_OPS
from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import RefusalError, describe
from kvpass.ir.graph import UNKNOWN, erase_dead_ops, functions, literal, name_of, ops_in, replace_op
from kvpass.ir.index_maps import numbered, origins
from kvpass.ir.tensors import DYNAMIC, shape_of, type_of
from kvpass.passes.analysis.softmax_attention import NoMatchError, match_sink_gate, match_softmax_attention
from kvpass.passes.analysis.token_locality import FILLS
from kvpass.passes.patterns.data_movement import SPLITS
from kvpass.passes.simplify import SIMPLIFIED_OPS, Simplify

log = logging.getLogger(__name__)

_SDPA = "aten.scaled_dot_product_attention"
# The ops that the passes understand. An export has torch decompose any other op.
UNDERSTOOD_OPS = KNOWN_OPS | SIMPLIFIED_OPS | {_SDPA, *SPLITS, *FILLS, "aten.unbind.int"}
_NONE_FOUND = "found no attention: no SDPA, and no matmul-softmax-matmul with the token count alone dynamic"


def _from_sdpa(op: ir.Operation) -> Attention:
    query, key, value, mask, dropout, causal, scale, _ = op.operands
    if literal(dropout) != 0:
        raise RefusalError(op, "attention has dropout; export the model in eval mode")
    if UNKNOWN in (literal(causal), literal(scale)):
        raise RefusalError(op, "attention's scale and is_causal must be constants")
    return Attention(
        query,
        key,
        value,
        head_map=(),
        scale=shape_of(query)[-1] ** -0.5 if literal(scale) is None else float(literal(scale)),
        original_kv_heads=0,
        causal=literal(causal),
        mask=None if literal(mask) is None else mask,
    )


def _unexpanded(heads: ir.Value, query_heads: int) -> tuple[ir.Value, tuple[int, ...]]:
    """The value before its heads were copied, and the head of it that each query head reads."""
    count, width = shape_of(heads)[1], shape_of(heads)[3]
    best, copies = heads, np.arange(count)
    for source, elements in origins(heads):
        fewer = numbered(source).size // width
        shape = (1, fewer, DYNAMIC, width)
        sources = elements[0, :, 0, 0] // width
        is_copied = np.array_equal(elements[0, :, 0], sources[:, None] * width + np.arange(width))
        if (
            shape_of(source) == shape
            and is_copied
            and fewer <= shape_of(best)[1]
            and len({*sources}) == fewer
        ):
            best, copies = source, sources
    return best, tuple(int(copies[head * count // query_heads]) for head in range(query_heads))


def _with_head_map(op: ir.Operation, attention: Attention) -> Attention:
    if any(type_of(each).rank != 4 for each in (attention.query, attention.key, attention.value)):
        raise RefusalError(op, "query, key and value must have rank 4")
    heads = attention.query_heads
    key, key_map = _unexpanded(attention.key, heads)
    value, value_map = _unexpanded(attention.value, heads)
    if key_map != value_map or list(key_map) != sorted(key_map):
        key, value = attention.key, attention.value
        key_map = tuple(head * attention.kv_heads // heads for head in range(heads))
    return replace(attention, key=key, value=value, head_map=key_map, original_kv_heads=shape_of(key)[1])


@dataclass(frozen=True)
class RaiseAttention:
    name: ClassVar[str] = "raise-attention"

    def run(self, module: ir.Operation) -> None:
        Simplify().run(module)
        near_misses = []
        for function in functions(module):
            for op in ops_in(function, _SDPA, "aten.matmul", "aten.bmm"):
                try:
                    found = _from_sdpa(op) if name_of(op) == _SDPA else match_softmax_attention(op)
                except NoMatchError as reason:
                    log.debug(
                        "%s: the softmax at %s is not attention: %s", self.name, describe(op.location), reason
                    )
                    near_misses.append(
                        RefusalError(op, f"found no attention: this softmax is not, as {reason}")
                    )
                    continue
                if found is None:
                    continue
                attention, last = _with_head_map(op, found), op
                if name_of(op) != _SDPA and (gate := match_sink_gate(op)):
                    last, attention = gate[0], replace(attention, sinks=gate[1])
                if malformation := attention.malformation():
                    raise RefusalError(op, malformation)
                builder = Builder(last)
                replace_op(last, builder.view(attention.build(builder).result, shape_of(op.result)))
            erase_dead_ops(function)
        blocks = [Attention.read(op) for op in attention_ops(module)]
        if not blocks:
            raise near_misses[0] if near_misses else RefusalError(module, _NONE_FOUND)
        shapes = sorted({f"{each.query_heads} query / {each.kv_heads} KV heads" for each in blocks})
        log.debug("%s: %d attention blocks of %s", self.name, len(blocks), ", ".join(shapes))
