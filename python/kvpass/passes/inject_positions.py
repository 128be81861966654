"""Positions that the graph counts for itself become an argument.

    %p = arange %tokens                    %p = %positions
    %c = cumsum (ones [1, %tokens])   =>   %c = %positions + 1
    %r = slice %table, 2, 2 + %tokens      %r = index_select %table, %positions + 2

Each candidate is evaluated at several lengths, and replaced only if it has the same offset at each. What
feeds nothing but attention masks is left to `inject-causal-mask`.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, Attention, decoder_function
from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import ancestors, literal, name_of, ops_in, replace_op, terminator
from kvpass.ir.index_maps import per_token
from kvpass.ir.lazy_torch import torch
from kvpass.ir.signature import ensure_argument
from kvpass.ir.tensors import DYNAMIC, carries_tokens, shape_of, type_of
from kvpass.passes.analysis.lengths import is_size, known_at

log = logging.getLogger(__name__)

_COUNTERS = ("aten.arange", "aten.arange.start", "aten.arange.start_step", "aten.cumsum")
_SLICE = "aten.slice.Tensor"
_LENGTHS = (2, 3, 17, 130, 4096)

# Builds an op's replacement from the list of positions.
Rewrite = Callable[[Builder, ir.Value], ir.Value]
Known = dict[int, dict[ir.Value, Any]]


def _shifted(builder: Builder, positions: ir.Value, start: int) -> ir.Value:
    return builder.pointwise("add.Scalar", positions, start, 1) if start else positions


def _match_counter(op: ir.Operation, known: Known) -> Rewrite | None:
    result = type_of(op.result)
    if max(per_token(result.shape)) > 1:
        return None
    counts = {length: evaluate(op.result, values).flatten() for length, values in known.items()}
    if any(len(each) != length for length, each in counts.items()):
        return None
    start = int(counts[_LENGTHS[0]][0])
    if not all(
        torch.equal(each.double(), torch.arange(length).double() + start) for length, each in counts.items()
    ):
        return None
    return lambda builder, positions: builder.convert(
        builder.view(_shifted(builder, positions, start), result.shape), result.dtype
    )


def _match_slice(op: ir.Operation, known: Known) -> Rewrite | None:
    """Matches `table[start : start + tokens]`, and `x[:tokens]` of a value that has just those tokens."""
    source, axis = op.operands[0], literal(op.operands[1])
    if not isinstance(axis, int) or shape_of(op.result)[axis] != DYNAMIC:
        return None
    size = shape_of(source)[axis]
    starts: set[int] = set()
    for length, values in known.items():
        start, end, step = (evaluate(each, values) for each in op.operands[2:])
        rows = range(length if size == DYNAMIC else size)[start:end:step]
        # The slice may stop at the table's end: `inject-kv-cache` limits the context to that.
        if rows.step != 1 or not (
            len(rows) == length or (rows.stop == size and len(rows) < length and starts)
        ):
            return None
        starts.add(rows.start)
    if len(starts) > 1:
        return None
    if size == DYNAMIC:
        return lambda builder, positions: op.operands[0]
    return lambda builder, positions: builder.aten(
        "index_select", type_of(op.result), op.operands[0], axis, _shifted(builder, positions, min(starts))
    )


def _outside_masks(function: ir.Operation) -> set[ir.Operation]:
    needed = list(terminator(function).operands)
    for each in map(Attention.read, ops_in(function, ATTENTION)):
        needed += [v for v in (each.query, each.key, each.value, each.written) if v is not None]
    return set(ancestors(needed, stop=lambda op: name_of(op) == ATTENTION or is_size(op)))


@dataclass(frozen=True)
class InjectPositions:
    name: ClassVar[str] = "inject-positions"

    def run(self, module: ir.Operation) -> None:
        function = decoder_function(module)
        positions, used = ensure_argument(function, "positions"), _outside_masks(function)
        candidates = [
            op
            for op in ops_in(function, *_COUNTERS, _SLICE)
            if op in used and carries_tokens(op.result) and len(type_of(op.result).dynamic_axes) == 1
        ]
        known = {length: known_at(function, length) for length in _LENGTHS}
        rewrites = []
        for op in candidates:
            try:
                rewrite = (_match_slice if name_of(op) == _SLICE else _match_counter)(op, known)
            except RefusalError:
                continue  # it depends on the tokens; `inject-kv-cache` refuses it if that matters
            rewrites += [(op, rewrite)] if rewrite else []
        for op, rewrite in rewrites:
            builder = Builder(op)
            replace_op(op, rewrite(builder, builder.view(positions, (DYNAMIC,))))
        log.debug("%s: %d counts of the tokens replaced", self.name, len(rewrites))
