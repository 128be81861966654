"""Counts the multiply-adds that a prompt needs, for `kvpass bench`."""

from collections import Counter
from math import prod

from iree.compiler import ir

from kvpass.artifact.manifest_parts import Work
from kvpass.ir.attention import Attention, cache_owners
from kvpass.ir.experts import PROJECTIONS, is_head_projection
from kvpass.ir.graph import ancestors, name_of
from kvpass.ir.index_maps import per_token
from kvpass.ir.recurrent import recurrent_ops
from kvpass.ir.tensors import carries_tokens, shape_of


def count_work(module: ir.Operation) -> Work:
    """Before any heads are copied. What follows the last cache or state is done only for the wanted rows."""
    blocks = cache_owners(module)
    for_each_token = sum(
        prod(per_token(shape_of(op.result))) * shape_of(op.operands[0])[-1]
        for op in ancestors(block.results[0] for block in [*blocks, *recurrent_ops(module)])
        if (name_of(op) in PROJECTIONS or is_head_projection(op)) and carries_tokens(op.result)
    )
    by_window: Counter[int] = Counter()
    for each in map(Attention.read, blocks):
        by_window[each.window or 0] += each.query_heads * (each.key_width + each.value_width)
    return Work(for_each_token, list(by_window), list(by_window.values()))
