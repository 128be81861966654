"""Masks that keep the top k keys by an indexer's scores, as in DeepSeek's sparse attention.

While a token sees no more keys than the indexer keeps, all are kept, whatever their scores. So up to that
length the mask is evaluated with noise for scores. Beyond it the model is refused.
"""

from typing import Any

from iree.compiler import ir

from kvpass.ir.diagnostics import TooLongError
from kvpass.ir.evaluate import evaluate
from kvpass.ir.experts import is_projected
from kvpass.ir.graph import ancestors, literal, name_of
from kvpass.ir.lazy_torch import torch
from kvpass.ir.tensors import DYNAMIC, shape_of
from kvpass.passes.analysis.lengths import is_size


def _is_choice(op: ir.Operation) -> bool:
    return name_of(op) == "aten.topk" and shape_of(op.operands[0])[-2:] == (DYNAMIC, DYNAMIC)


def _is_product(op: ir.Operation) -> bool:
    return name_of(op) in ("aten.matmul", "aten.bmm") and is_projected(op.result)


def _choices_in(mask: ir.Value) -> list[ir.Operation]:
    return list(filter(_is_choice, ancestors([mask], stop=lambda op: is_size(op) or _is_choice(op))))


def with_every_key_chosen(mask: ir.Value, length: int, known: dict[ir.Value, Any]) -> dict[ir.Value, Any]:
    """Adds the results of the mask's top-k ops to `known`. The random scores reach nothing else."""
    chosen, generator = dict[ir.Value, Any](), torch.Generator().manual_seed(length)
    for op in _choices_in(mask):
        scores = op.operands[0]
        if (kept := evaluate(op.operands[1], known)) < length:
            raise TooLongError(op, f"kvpass has no support for attention to only the best {kept} keys", kept)
        products = filter(
            _is_product, ancestors([scores], stop=lambda each: is_size(each) or _is_product(each))
        )
        noise = {
            each.result: torch.randn(
                [length if size == DYNAMIC else size for size in shape_of(each.result)], generator=generator
            )
            for each in products
        }
        top = evaluate(scores, known | noise).topk(kept, literal(op.operands[2]), literal(op.operands[3]))
        chosen |= dict(zip(op.results, top, strict=True))
    return known | chosen
