"""Leaves one device's part of a sharded module, with an exchange for each crossing that it has a part in.

    %p0 = linear ...                 on 0         %p1 = linear ...
    %p1 = linear ...                 on 1         %done1, %o1 = kvpass.sum_ranks(%done0, %p1)
    %o0, %o1 = all_reduce(%p0, %p1)         =>    %h1 = linear %o1
    %h1 = linear %o1                 on 1         %done2 = kvpass.send_to(%done1, %h1) {peer = 0}
    return all_gather(%h0, %h1)      on 0         return kvpass.finish(%done2)

Every rank has its exchanges in the order of the whole module, so they cannot deadlock.
Only rank 0 is given embeddings. A rank with no result returns one column of undefined values.

Where the devices are stages, the last returns its hidden states, and rank 0 gets a function of its own for
the output head. Its decoder then waits for no later stage, and can start on the next chunk.
"""

from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import ClassVar

from iree.compiler import ir

from kvpass.artifact.ranks import OUTPUT_HEAD
from kvpass.ir.builder import DEVICE, Builder, device_of, to_attribute
from kvpass.ir.devices import (
    ALL_GATHER,
    ALL_REDUCE,
    DEVICE_COUNT,
    PIPELINED,
    SEND,
    derived_from,
    device_count,
    owners_in,
    result_devices,
)
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import (
    ancestors,
    block_of,
    erase_dead_ops,
    functions,
    module_of,
    name_of,
    ops_in,
    terminator,
)
from kvpass.ir.ranks import FINISH, RANK, RECEIVE_FROM, SEND_TO, SUM_RANKS, Exchange
from kvpass.ir.signature import find_argument, roles, update_signature
from kvpass.ir.symbols import append_symbols, find_function
from kvpass.ir.tensors import DTYPE_BYTES, DYNAMIC, TensorType, is_tensor, shape_of, type_of
from kvpass.passes.insert_crossings import InsertCrossings

_NO_RESULT = TensorType((1, DYNAMIC, 1))


def _check_crossing(op: ir.Operation, value: ir.Value) -> None:
    tensor = type_of(value) if is_tensor(value) else None
    if not tensor or tensor.dtype not in DTYPE_BYTES or len(tensor.dynamic_axes) > 1 or 0 in tensor.shape:
        raise RefusalError(op, f"a {value.type} cannot cross between ranks; try another --split")


def _check(function: ir.Operation, owners: dict[ir.Value, int]) -> None:
    for op in ops_in(function):
        name, device = name_of(op), device_of(op)
        if name == ALL_REDUCE and set(map(type_of, op.operands)) != {TensorType(shape_of(op.results[0]))}:
            raise RefusalError(op, "ranks can sum only f32 tensors of one shape")
        for value in op.operands:
            if name in (SEND, ALL_GATHER) or (device is not None and owners.get(value, device) != device):
                _check_crossing(op, value)


def _row_width(value: ir.Value) -> int | None:
    """The width of a token's row, if the value is contiguous rows of f32."""
    shape = shape_of(value)
    if type_of(value).dtype != "f32" or DYNAMIC not in shape or prod(shape[: shape.index(DYNAMIC)]) != 1:
        return None
    return prod(shape[shape.index(DYNAMIC) + 1 :])


def _is_row_count(op: ir.Operation, rows: ir.Value) -> bool:
    return name_of(op) == "aten.size.int" and op.operands[0] == rows


def _output_head(function: ir.Operation, owners: dict[ir.Value, int]) -> list[ir.Operation]:
    """The last stage's send and the ops after it, if they need nothing else of the call; or else none."""
    module = module_of(function)
    rows = find_argument(function, "rows")
    results = terminator(function).operands
    if PIPELINED not in module.attributes or rows is None or len(results) != 1 or not _row_width(results[0]):
        return []
    ops = list(ancestors(results, stop=lambda op: name_of(op) == SEND or _is_row_count(op, rows)))
    sends = [op for op in ops if name_of(op) == SEND]
    if len(sends) != 1 or owners.get(hidden := sends[0].operands[0]) != device_count(module) - 1:
        return []
    others, arguments = [op for op in ops if op != sends[0]], set(block_of(function).arguments)
    needs_more = any(not arguments.isdisjoint(op.operands) for op in others if not _is_row_count(op, rows))
    is_rows = hidden in derived_from(function, [rows]) and _row_width(hidden)
    return [sends[0], *others] if is_rows and not needs_more else []


def _outline_head(function: ir.Operation, ops: list[ir.Operation]) -> None:
    module = module_of(function)
    rows = find_argument(function, "rows")
    logits = terminator(function).operands[0]
    arrived = ops[0].result
    given = TensorType((DYNAMIC, _row_width(arrived) or 0)).as_torch()
    append_symbols(
        module, f"func.func @{OUTPUT_HEAD}(%hidden: {given}) -> {given} {{ return %hidden : {given} }}"
    )
    head = find_function(module, OUTPUT_HEAD)
    hidden, builder = block_of(head).arguments[0], Builder(terminator(head))
    copies = {arrived: builder.view(hidden, shape_of(arrived))}
    for op in ops[1:]:
        copy = op.clone(builder.point).operation
        for position, operand in enumerate(op.operands):
            copy.operands[position] = hidden if operand == rows else copies[operand]
        copies |= zip(op.results, copy.results, strict=True)
    terminator(head).operands[0] = builder.view(copies[logits], (DYNAMIC, _row_width(logits) or 0))
    update_signature(head, [None])


class _Extractor:
    def __init__(self, function: ir.Operation, rank: int) -> None:
        self._function, self._rank, self._owners = function, rank, owners_in(function)
        _check(function, self._owners)
        self._first, self._rows = block_of(function).arguments[0], find_argument(function, "rows")
        self._by_rows = derived_from(function, [] if self._rows is None else [self._rows])
        # The decoder's first argument is the embedder's result, so the order holds across the two.
        self._latest = self._first

    def _exchange(
        self,
        name: str,
        before: ir.Operation,
        like: ir.Value,
        sent: ir.Value | None,
        peer: int | None = None,
        received: TensorType | None = None,
    ) -> ir.Value:
        """Returns the received value, which has as many rows as `like`."""
        sized_like = self._rows if like in self._by_rows else self._first
        received = None if name == SEND_TO else received or type_of(like)
        op = Exchange(name, sized_like, self._latest, sent, received, peer).build(Builder(before))
        self._latest = op.results[0]
        return op.results[-1]

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        if old in self._owners:
            self._owners[new] = self._rank
        (self._by_rows.add if old in self._by_rows else self._by_rows.discard)(new)
        old.replace_all_uses_with(new)

    def _pass_on(self, op: ir.Operation, value: ir.Value, destination: int | None) -> ir.Value:
        """Returns the value as the destination has it."""
        source = self._owners.get(value, destination)
        if source != destination == self._rank:
            return self._exchange(RECEIVE_FROM, op, value, None, source)
        if destination != source == self._rank:
            self._exchange(SEND_TO, op, value, value, destination)
        return value

    def _sum(self, op: ir.Operation) -> ir.Value:
        own = [each for each in op.operands if self._owners.get(each, 0) == self._rank]
        part = reduce(Builder(op).add, own) if own else None
        return self._exchange(SUM_RANKS, op, op.results[self._rank], part)

    def _cross(self, op: ir.Operation) -> None:
        if name_of(op) == ALL_REDUCE:
            self._replace(op.results[self._rank], self._sum(op))
            return
        axis = op.attributes["axis"].value if name_of(op) == ALL_GATHER else 0
        for result, device in zip(op.results, result_devices(op), strict=True):
            pieces = [self._pass_on(op, piece, device) for piece in op.operands]
            if device == self._rank:
                self._replace(result, Builder(op).cat(pieces, axis))

    def run(self) -> None:
        function, end, result_rank = self._function, terminator(self._function), 0
        if head := _output_head(function, self._owners):
            if self._rank == 0:
                _outline_head(function, head)
            hidden = head[0].operands[0]
            result_rank = self._owners[hidden]
            end.operands[0] = Builder(end).view(hidden, (1, DYNAMIC, _row_width(hidden) or 0))
            self._by_rows.add(end.operands[0])
            erase_dead_ops(function)
        for op in ops_in(function, SEND, ALL_GATHER, ALL_REDUCE):
            self._cross(op)
        for position, value in enumerate(end.operands):
            if self._rank != result_rank:  # the embedder's result keeps its type, as the decoder takes it
                result = _NO_RESULT if value in self._by_rows else None
                end.operands[position] = self._exchange(FINISH, end, value, None, received=result)
            elif self._latest != self._first:
                end.operands[position] = self._exchange(FINISH, end, value, value)
        update_signature(function, roles(function))
        erase_dead_ops(function)  # which by now are all the other ranks' ops


@dataclass(frozen=True)
class ExtractRank:
    name: ClassVar[str] = "extract-rank"
    rank: int = 0

    def run(self, module: ir.Operation) -> None:
        if RANK in module.attributes and module.attributes[RANK].value == self.rank:
            return
        if (devices := device_count(module)) == 1:
            raise RefusalError(module, "the module is for one device; run shard first")
        if not 0 <= self.rank < devices:
            raise RefusalError(module, f"a module for {devices} devices has no rank {self.rank}")
        InsertCrossings().run(module)
        for extractor in [_Extractor(function, self.rank) for function in functions(module)]:
            extractor.run()
        for op in (op for function in functions(module) for op in ops_in(function)):
            if DEVICE in op.attributes:
                del op.attributes[DEVICE]
        for name in (DEVICE_COUNT, PIPELINED):
            if name in module.attributes:
                del module.attributes[name]
        module.attributes[RANK] = to_attribute(self.rank)
