"""Has latent attention (MLA) attend in its latent space, so that only the latent is cached.

    %k, %v = linear %latent, %w                  %q' = cat (%q x <K's part of %w>, %q_rope)
    attention cat(%q, %q_rope),            =>    %k' = cat (%latent, %k_rope)
              cat(%k, expand %k_rope), %v        (attention %q', %k' {latent_width}) x <V's part of %w>

Keys and values must come from one projection without a bias, of something that the queries do not come from.
What is left of the key must be the same for every head.
"""

import logging
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, Attention, decoder_function
from kvpass.ir.builder import Builder
from kvpass.ir.graph import ancestors, items_of, literal, name_of, ops_in, produced_by, producer, replace_op
from kvpass.ir.index_maps import is_row_per_token, origin, origins
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DYNAMIC, is_tensor, shape_of, type_of

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Latent:
    expansion: ir.Operation
    key_rows: np.ndarray  # [head][column]: the rows of the expansion's weight
    value_rows: np.ndarray
    shared_key: list[ir.Value]  # the key's further parts, each of one head


def _single_head(heads: ir.Value) -> ir.Value | None:
    """The one head that all these heads are copies of, if there is one."""
    width = shape_of(heads)[3]
    for source, elements in origins(heads):
        if shape_of(source) == (1, 1, DYNAMIC, width) and (elements == np.arange(width)).all():
            return source
    return None


def _match(attention: Attention) -> _Latent | None:
    if attention.cache:
        return None
    source, value_rows = origin(attention.value)
    expansion = produced_by(source, "aten.linear")
    if expansion is None or attention.kv_heads != attention.query_heads:
        return None
    latent, weight, bias = expansion.operands
    cat = produced_by(attention.key, "aten.cat")
    first, *rest = (
        items_of(cat.operands[0]) if cat and literal(cat.operands[1]) in (-1, 3) else [attention.key]
    )
    key_source, key_rows = origin(first)
    shared = [head for part in rest if (head := _single_head(part)) is not None]
    if key_source != source or len(shared) < len(rest):
        return None
    if not is_row_per_token(latent) or not is_constant(weight) or is_tensor(bias):
        return None
    # A fused QKV projection without RoPE also gets this far, but its input feeds the queries too.
    feeding_query = ancestors([attention.query], stop=lambda op: name_of(op) == ATTENTION)
    if producer(origin(latent)[0]) in {None, *feeding_query}:
        return None
    return _Latent(expansion, key_rows[0, :, 0], value_rows[0, :, 0], shared)


def _absorb(op: ir.Operation, found: _Latent) -> None:
    attention, builder = Attention.read(op), Builder(op)
    latent, weight, _ = found.expansion.operands
    width, expanded = shape_of(latent)[-1], found.key_rows.shape[1]

    def per_head(rows: np.ndarray) -> ir.Value:
        return builder.view(builder.take(weight, 0, rows.ravel().tolist()), (*rows.shape, width))

    def project(heads: ir.Value, matrices: ir.Value) -> ir.Value:
        return builder.aten("matmul", type_of(heads).with_size(3, shape_of(matrices)[2]), heads, matrices)

    query = [project(builder.take(attention.query, 3, range(expanded)), per_head(found.key_rows))]
    if found.shared_key:
        query.append(builder.slice(attention.query, 3, expanded, attention.key_width))
    key = builder.cat([builder.view(latent, (1, 1, DYNAMIC, width)), *found.shared_key], 3)
    absorbed = replace(
        attention,
        query=builder.cat(query, 3),
        key=key,
        value=key,
        latent_width=width,
        head_map=(0,) * attention.query_heads,
        original_kv_heads=1,
    ).build(builder)
    replace_op(op, project(absorbed.result, builder.permute(per_head(found.value_rows), [0, 2, 1])))


@dataclass(frozen=True)
class AbsorbLatent:
    name: ClassVar[str] = "absorb-latent"

    def run(self, module: ir.Operation) -> None:
        ops, count = ops_in(decoder_function(module), ATTENTION), 0
        for op in ops:
            if found := _match(Attention.read(op)):
                _absorb(op, found)
                count += 1
        log.debug("%s: %d of %d attention blocks attend in a latent space", self.name, count, len(ops))
