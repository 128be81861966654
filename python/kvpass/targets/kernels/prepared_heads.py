"""The norms and RoPE that the attention kernels apply themselves, and the heads that they start from."""

from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.index_maps import numbered
from kvpass.ir.tensors import DYNAMIC, shape_of
from kvpass.targets.kernels.abi import NormKind
from kvpass.targets.kernels.matchers import Heads, Norm, match_norm
from kvpass.targets.kernels.packing import norm_weights_of
from kvpass.targets.kernels.rope import Rope, Table, match_rope


@dataclass(frozen=True)
class PreparedHeads:
    heads: list[Heads]
    inputs: dict[str, ir.Value | None]
    constants: dict[str, float]


def as_row(builder: Builder, heads: Heads) -> ir.Value:
    source, elements, shape = heads.source, heads.elements, shape_of(heads.source)
    if any(size != 1 for size in shape[: shape.index(DYNAMIC)]):
        source = builder.permute(source, sorted(range(len(shape)), key=lambda axis: shape[axis] != DYNAMIC))
    return builder.take(
        builder.view(source, (1, DYNAMIC, numbered(source).size)), 2, elements.ravel().tolist()
    )


def _joined(builder: Builder, parts: list[Heads]) -> Heads:
    if len(parts) == 1:
        return parts[0]
    runs = [builder.view(as_row(builder, each), (1, DYNAMIC, *each.elements.shape)) for each in parts]
    return Heads.of(builder.cat(runs, 3))


def _table(builder: Builder, table: Table) -> ir.Value:
    row = as_row(builder, Heads(table.source, np.array([table.columns])))
    return builder.pointwise("neg", row) if table.is_negated else row


def _before_rope(builder: Builder, heads: list[Heads]) -> tuple[list[Heads], Rope | None]:
    rotations = [found for each in heads if (found := match_rope(each))]
    if len(rotations) < len(heads) or len({each.rope for each in rotations}) > 1:
        return heads, None
    return [_joined(builder, each.parts) for each in rotations], rotations[0].rope


def _before_norms(heads: list[Heads], epsilon: float | None = None) -> tuple[list[Heads], list[Norm]]:
    norms = [found for each in heads if each.is_whole_source and (found := match_norm(each.source))]
    is_alike = all((each.kind, each.epsilon) == (NormKind.RMS, epsilon or norms[0].epsilon) for each in norms)
    if len(norms) < len(heads) or not is_alike:
        return heads, []
    return [Heads.of(each.source) for each in norms], norms


def prepare_heads(
    builder: Builder, query: ir.Value, key: ir.Value | None, value: ir.Value | None
) -> PreparedHeads:
    """Strips what the kernels can apply. The result's `heads` are the query's, then any key's and value's."""
    heads, rope = _before_rope(builder, [Heads.of(each) for each in (query, key) if each is not None])
    heads, norms = _before_norms(heads)
    norms_last = False
    if norms and rope is None:
        heads, rope = _before_rope(builder, heads)
        norms_last = rope is not None
    values, value_norms = [] if value is None else [Heads.of(value)], list[Norm]()
    if norms and values:
        values, value_norms = _before_norms(values, norms[0].epsilon)
    weights = [norm_weights_of(builder, each) for each in (*norms, *value_norms)]
    inputs = {
        "norm_weights": builder.cat(weights, 0) if weights else None,
        "cos": _table(builder, rope.cos) if rope else None,
        "sin": _table(builder, rope.sin) if rope else None,
    }
    constants = {
        "queries_only": key is None,
        "rotary_start": rope.start if rope else 0,
        "rotary_width": len(rope.cos.columns) if rope else 0,
        "interleaved": bool(rope and rope.interleaved),
        "norms_last": norms_last,
        "has_value_norm": bool(value_norms),
        "epsilon": norms[0].epsilon if norms else 0.0,
    }
    return PreparedHeads([*heads, *values], inputs, constants)
