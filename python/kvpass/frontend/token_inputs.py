"""Moves what a decoder makes of its token ids into the embedder, as further columns of each embedding.

Per-layer embeddings are the main case. The decoder then needs no ids, and every entry point stays as it is.

    embedder(%tokens) = %e                       embedder(%tokens) = cat(%e, embedding %table, %tokens)
    decoder(%e, %tokens):                  =>    decoder(%wide):
        %p = embedding %table, %tokens               %e, %p = split %wide
"""

from math import prod

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import unsupported
from kvpass.ir.graph import LIST, ancestors, name_of, ops_in, producer, terminator
from kvpass.ir.index_maps import keeps_tokens_apart, per_token
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DYNAMIC, is_tensor, shape_of, type_of


def _is_size(op: ir.Operation) -> bool:
    return name_of(op) == "aten.size.int"


def _is_float(value: ir.Value) -> bool:
    return is_tensor(value) and type_of(value).dtype.startswith(("f", "bf"))


def _made_of_ids(function: ir.Operation, tokens: ir.Value) -> list[ir.Value]:
    """The last values on the way to the logits that depend on the ids alone: up to the first floats."""
    needed = set(ancestors([terminator(function).operands[0]], stop=_is_size))
    own, found = {tokens}, dict[ir.Value, None]()
    for op in ops_in(function):
        if op not in needed or _is_size(op) or own.isdisjoint(op.operands):
            continue
        is_own = name_of(op) != LIST and all(
            not _is_float(each) if each in own else not is_tensor(each) or is_constant(each)
            for each in op.operands
        )
        if is_own:
            own.update(op.results)
        else:
            found |= dict.fromkeys(each for each in op.operands if each in own)
    return list(found)


def _columns(value: ir.Value) -> int:
    return prod(per_token(shape_of(value)))


def widen_embeddings(function: ir.Operation, embeddings: ir.Value, tokens: ir.Value) -> None:
    """Rewrites the traced function, which takes both and returns the logits and its own embeddings."""
    extras, end = _made_of_ids(function, tokens), terminator(function)
    for each in extras:
        if not is_tensor(each) or not keeps_tokens_apart((1, DYNAMIC, _columns(each)), shape_of(each)):
            op = producer(each) or function
            raise unsupported(op, f"{name_of(op)} across token ids")
    if not extras:
        return
    # Ids, and masks of them, are exact in f32.
    last, first = Builder(end), Builder(ops_in(function)[0])
    parts = [end.operands[1], *extras]
    embedder_ops = {*ancestors(parts, stop=_is_size)}
    uses = [
        [
            (use.owner.operation, use.operand_number)
            for use in each.uses
            if use.owner.operation not in embedder_ops
        ]
        for each in (embeddings, *extras)
    ]
    types = [type_of(each) for each in (embeddings, *extras)]
    rows = [last.view(last.convert(each, "f32"), (1, DYNAMIC, _columns(each))) for each in parts]
    wide, start = last.cat(rows, 2), 0
    embeddings.set_type(wide.type)
    for row, tensor, places in zip(rows, types, uses, strict=True):
        cut = first.slice(embeddings, 2, start, start := start + _columns(row))
        value = first.convert(first.view(cut, tensor.shape), tensor.dtype)
        for user, position in places:
            user.operands[position] = value
    end.operands[1] = wide
