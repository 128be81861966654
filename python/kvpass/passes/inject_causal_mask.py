"""Replaces the graph's own mask by one derived from each token's index in its sequence.

    kvpass.attention(%q, %k, %v, %mask)    =>    kvpass.attention(%q, %k, %v, %indices) {causal, window = 8}

That is right for any number of new tokens after any past. The old mask is evaluated first, and unless it is
exactly causal, with or without a sliding window, the model is refused.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, Attention, decoder_function
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import ancestors, literal, name_of, ops_in, producer
from kvpass.ir.signature import ensure_argument, find_argument
from kvpass.ir.tensors import DYNAMIC, is_tensor, shape_of
from kvpass.passes.scores import HIDDEN
from kvpass.planning.placement import Placement

log = logging.getLogger(__name__)

_ALWAYS_TRIED = (1, 2, 3, 17, 130, 4096)
_LONGEST_PROBE = 16385  # a mask of this side takes 1 GiB


def _is_size(op: ir.Operation) -> bool:
    return name_of(op) == "aten.size.int"


def _probe_lengths(mask: ir.Value, context: int) -> list[int]:
    """A long context is not tried in full: a mask changes its pattern only where its constants say."""
    numbers: list[Any] = []
    for op in ancestors([mask], stop=_is_size):
        numbers += shape_of(op.results[0]) if is_tensor(op.results[0]) else [literal(op.results[0])]
    scales = [abs(int(each)) for each in numbers if isinstance(each, int | float) and abs(each) < context]
    longest = max(_ALWAYS_TRIED[-1], 2 * max(scales, default=0) + 1)
    return sorted({min(length, context) for length in (*_ALWAYS_TRIED, longest)})


def _needs_inputs(value: ir.Value) -> bool:
    ops = [op for op in ancestors([value], stop=_is_size) if not _is_size(op)]
    return any(
        producer(each) is None for each in [value, *(operand for op in ops for operand in op.operands)]
    )


def _known_at(function: ir.Operation, length: int) -> dict[ir.Value, Any]:
    """The positions, and the sizes of tensors that only a real call could compute."""
    known: dict[ir.Value, Any] = {}
    if (positions := find_argument(function, "positions")) is not None:
        known[positions] = torch.arange(length).reshape(shape_of(positions))
    for op in ops_in(function, "aten.size.int"):
        if _needs_inputs(op.operands[0]):
            size = shape_of(op.operands[0])[literal(op.operands[1])]
            known[op.result] = length if size == DYNAMIC else size
    return known


def _visible(op: ir.Operation, function: ir.Operation, attention: Attention, length: int) -> torch.Tensor:
    """[heads or 1, query, key]: which keys each query sees."""
    assert attention.mask is not None
    try:
        mask = evaluate(attention.mask, _known_at(function, length))
    except RefusalError as error:
        raise RefusalError(op, f"cannot show that the attention mask is causal: {error}") from error
    if mask.dtype != torch.bool:
        if not ((mask == 0) | (mask <= HIDDEN)).all():
            raise RefusalError(op, "the attention mask adds a bias to the scores, which is not supported")
        mask = mask == 0
    visible = mask.expand(*mask.shape[:-2], length, length).reshape(-1, length, length)
    return visible.tril() if attention.causal else visible


def _window_of(op: ir.Operation, function: ir.Operation, attention: Attention, context: int) -> int | None:
    if attention.mask is None:
        if not attention.causal:
            raise RefusalError(op, "attention has no mask, so tokens see later ones and cannot be cached")
        return None
    lengths, window = _probe_lengths(attention.mask, context), 0
    if lengths[-1] > _LONGEST_PROBE:
        raise RefusalError(
            op, f"the mask's window is too long to check; use --context {_LONGEST_PROBE} or less"
        )
    for length in reversed(lengths):
        visible = _visible(op, function, attention, length)
        window = window or int(visible[0, -1].sum())
        expected = torch.ones(length, length, dtype=torch.bool).tril_().triu_(1 - window)
        if window == 0 or not all(torch.equal(head, expected) for head in visible):
            raise RefusalError(op, "the attention mask is neither causal nor a causal sliding window")
    return window if window < lengths[-1] else None


@dataclass(frozen=True)
class InjectCausalMask:
    name: ClassVar[str] = "inject-causal-mask"
    context: int = 4096  # the mask must be causal up to this length

    def __post_init__(self) -> None:
        Placement(context=self.context)

    def run(self, module: ir.Operation) -> None:
        function = decoder_function(module)
        by_mask: dict[tuple[ir.Value | None, bool], int | None] = {}
        windows: dict[ir.Operation, int | None] = {}
        for op in ops_in(function, ATTENTION):
            attention = Attention.read(op)
            if attention.indices is None:
                mask = (attention.mask, attention.causal)
                if mask not in by_mask:
                    by_mask[mask] = _window_of(op, function, attention, self.context)
                windows[op] = by_mask[mask]
        indices = ensure_argument(function, "indices")
        for op, window in list(windows.items()):
            replace(Attention.read(op), mask=None, causal=True, window=window, indices=indices).replace(op)
        windowed = sum(window is not None for window in windows.values())
        log.info("%s: %d masks replaced, %d of them with a window", self.name, len(windows), windowed)
