"""Finds out what an attention mask does, by evaluating it at several lengths."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from kvpass.ir.attention import Attention
from kvpass.ir.diagnostics import RefusalError, TooLongError
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import ancestors, literal, produced_by
from kvpass.ir.lazy_torch import torch
from kvpass.ir.tensors import is_tensor, shape_of, type_of
from kvpass.passes.analysis.lengths import is_size, known_at
from kvpass.passes.analysis.softmax_attention import HIDDEN
from kvpass.passes.analysis.top_k_masks import with_every_key_chosen

_ALWAYS_TRIED = (1, 2, 3, 17, 130, 4096)
_LONGEST_PROBE = 16385  # a square f32 mask of this length takes 1 GiB
_ROUNDING = 4 * 2.0**-23  # of the largest bias, which a few f32 operations have made


@dataclass(frozen=True)
class CausalMask:
    window: int | None = None
    slopes: tuple[float, ...] | None = None
    checked_length: int | None = None
    chunked: bool = False


def _probe_lengths(mask: ir.Value, window: int | None, context: int) -> list[int]:
    """A long context is not tried in full: a mask changes its pattern only where its constants say."""
    numbers: list[Any] = [window]
    for op in ancestors([mask], stop=is_size):
        numbers += shape_of(op.results[0]) if is_tensor(op.results[0]) else [literal(op.results[0])]
    scales = [abs(int(each)) for each in numbers if isinstance(each, int | float) and abs(each) < context]
    longest = max(_ALWAYS_TRIED[-1], 2 * max(scales, default=0) + 1)
    return sorted({min(length, context) for length in (*_ALWAYS_TRIED, longest)})


def terms_of(mask: ir.Value) -> list[ir.Value]:
    """Splits a sum, such as ALiBi's bias plus a mask. The terms broadcast, so they are far smaller."""
    total = produced_by(mask, "aten.add.Tensor")
    if (
        total is None
        or literal(total.operands[2]) != 1
        or any(type_of(each).dtype != "f32" for each in total.operands[:2])
    ):
        return [mask]
    return [*terms_of(total.operands[0]), *terms_of(total.operands[1])]


def _is_linear(bias: torch.Tensor, slope: float, visible: torch.Tensor | None) -> bool:
    """Whether each row of [queries or 1, keys] rises by `slope` from key to key, where it is visible."""
    levels = bias - slope * torch.arange(bias.shape[1])
    deviations = levels - (levels[:, -1:] if visible is None else levels.diagonal()[:, None])
    if visible is not None:
        deviations, bias = deviations[visible], bias[visible]
    return bool(deviations.abs().max() <= _ROUNDING * max(bias.abs().max(), abs(slope) * levels.shape[1]))


def _causal(length: int, window: int, chunked: bool) -> torch.Tensor:
    visible = torch.ones(length, length, dtype=torch.bool).tril_().triu_(1 - window)
    if chunked:
        chunks = torch.arange(length) // window
        visible &= chunks[:, None] == chunks
    return visible


class _MaskAnalysis:
    """Infers the window and slopes at the longest length, and checks the shorter lengths against them."""

    def __init__(self, op: ir.Operation) -> None:
        self.op, self.attention = op, Attention.read(op)
        self.window, self.chunked = 0, False
        self.slopes: dict[ir.Value, list[float]] = {}  # by term, for each of its heads

    def evaluated(self, term: ir.Value, length: int) -> torch.Tensor:
        """[heads or 1, queries or 1, keys]"""
        try:
            known = with_every_key_chosen(term, length, known_at(self.op.parent.operation, length))
            values = torch.atleast_2d(evaluate(term, known))
        except TooLongError:
            raise
        except RefusalError as error:
            raise RefusalError(self.op, f"cannot show that the attention mask is causal: {error}") from error
        return values.expand(*values.shape[:-1], length).reshape(-1, values.shape[-2], length)

    def check(self, length: int) -> None:
        assert self.attention.mask is not None
        visible = torch.ones(1, length, length, dtype=torch.bool)
        if self.attention.causal:  # the op's own attributes hide keys too
            visible &= _causal(length, self.attention.window or length, self.attention.chunked)
        biases = {}
        for term in terms_of(self.attention.mask):
            values = self.evaluated(term, length)
            if values.dtype == torch.bool:
                visible = visible & values
                continue
            # A term that is the same for all queries cannot be what makes the mask causal.
            is_by_key = values.shape[1] < length
            visible = visible if is_by_key else visible & ~(values <= HIDDEN)
            biases[term] = (values, is_by_key)
        if not self.window:
            self.window = int(visible[0, :, 0].sum())
            self.chunked = 1 < self.window < length and int(visible[0, self.window].sum()) == 1
        expected = _causal(length, self.window, self.chunked)
        if self.window == 0 or not all(torch.equal(head, expected) for head in visible):
            raise RefusalError(
                self.op, "the attention mask is neither causal nor a causal sliding window or chunk"
            )
        for term, (values, is_by_key) in biases.items():
            self.check_bias(term, values, None if is_by_key else expected)

    def check_bias(self, term: ir.Value, values: torch.Tensor, visible: torch.Tensor | None) -> None:
        if term not in self.slopes:
            span = values.shape[2] if visible is None else self.window
            last_row = (
                values[:, span - 1, :span] if self.chunked and visible is not None else values[:, -1]
            ).double()
            self.slopes[term] = ((last_row[:, -1] - last_row[:, -span]) / max(span - 1, 1)).tolist()
        own = values[:, 0] if visible is None else values.diagonal(dim1=1, dim2=2)
        if (
            self.attention.sinks is not None and own.any()
        ):  # without sinks, a constant added to a row has no effect
            raise RefusalError(
                self.op, "the attention mask adds a bias that shifts the scores against the sinks"
            )
        for bias, slope in zip(values, self.slopes[term], strict=True):
            is_zero = slope == 0 and visible is not None and not (visible & (bias != 0)).any()
            if not is_zero and not _is_linear(bias, slope, visible):
                reason = (
                    "the attention mask adds a bias that is not in proportion to the distance, as ALiBi's is"
                )
                raise RefusalError(self.op, reason)


def read_mask(op: ir.Operation, context: int) -> CausalMask:
    """Refuses any mask but a causal one, with or without a sliding window or chunks, and ALiBi."""
    analysis = _MaskAnalysis(op)
    attention = analysis.attention
    if attention.mask is None:
        if not attention.causal:
            raise RefusalError(op, "attention has no mask, so tokens see later ones and cannot be cached")
        return CausalMask(attention.window, attention.slopes, chunked=attention.chunked)
    lengths = _probe_lengths(attention.mask, attention.window, context)
    if lengths[-1] > _LONGEST_PROBE:
        raise TooLongError(op, "the mask's window is too long to check", _LONGEST_PROBE)
    for length in reversed(lengths):
        analysis.check(length)
    slopes = torch.tensor(attention.slopes or [0.0] * attention.query_heads, dtype=torch.float64)
    for term in terms_of(attention.mask):
        slopes += torch.tensor(analysis.slopes.get(term, [0.0]), dtype=torch.float64)
    window = analysis.window if analysis.window < lengths[-1] else None
    return CausalMask(
        window, tuple(slopes.float().tolist()) if slopes.any() else None, context, analysis.chunked
    )
