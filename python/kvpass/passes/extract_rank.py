"""Leaves one device's part of a sharded module, with an exchange wherever a value crosses to another.

    %p0 = linear ...                 on 0         %p1 = linear ...
    %p1 = linear ...                 on 1         %done1, %o1 = kvpass.sum_ranks(%done0, %p1)
    %o0, %o1 = all_reduce(%p0, %p1)         =>    %h1 = linear %o1
    %h1 = linear %o1                 on 1         %done2 = kvpass.send_to(%done1, %h1) {peer = 0}
    return cat (%h0, %h1)            on 0         return kvpass.finish(%done2)

Every rank has its exchanges in the order of the whole module, so none can wait for another in a circle.
Only rank 0 is given embeddings, and only its results mean anything.
"""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

from iree.compiler import ir

from kvpass.ir.builder import DEVICE, Builder, device_of, to_attribute
from kvpass.ir.devices import ALL_REDUCE, DEVICE_COUNT, SEND, device_count
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import block_of, erase_dead_ops, functions, name_of, ops_in, replace_op, users
from kvpass.ir.ranks import FINISH, RANK, RECEIVE_FROM, SEND_TO, SUM_RANKS, Exchange
from kvpass.ir.signature import find_argument
from kvpass.ir.tensors import DTYPE_BYTES, is_tensor, shape_of, type_of


class _Crossing(NamedTuple):
    value: ir.Value
    source: int
    destination: int
    consumers: list[ir.Operation]


def _derived_from(function: ir.Operation, sources: list[ir.Value]) -> set[ir.Value]:
    found = set(sources)
    for op in ops_in(function):
        if not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def _homes(function: ir.Operation) -> dict[ir.Value, int]:
    """The device of each value that only one has. Any rank can make what no argument reaches."""
    totals = [result for op in ops_in(function, ALL_REDUCE) for result in op.results]
    varying = _derived_from(function, [*block_of(function).arguments, *totals])
    embeddings = find_argument(function, "embeddings")
    homes = {} if embeddings is None else {embeddings: 0}
    for op in ops_in(function):
        for number, result in enumerate(op.results):
            device = number if name_of(op) == ALL_REDUCE else device_of(op)
            if device is not None and result in varying:
                homes[result] = device
    return homes


def _crossings(value: ir.Value, homes: dict[ir.Value, int]) -> list[_Crossing]:
    if value not in homes:
        return []
    consumers: dict[int, list[ir.Operation]] = {}
    for user in users(value):
        if (device := device_of(user)) is not None and device != homes[value]:
            consumers.setdefault(device, []).append(user)
    for user, *_ in consumers.values():
        tensor = type_of(value) if is_tensor(value) else None
        if not tensor or tensor.dtype not in DTYPE_BYTES or len(tensor.dynamic_axes) > 1 or 0 in tensor.shape:
            raise RefusalError(user, f"a {value.type} cannot cross between ranks; try another --split")
    return [_Crossing(value, homes[value], device, consumers[device]) for device in sorted(consumers)]


class _Extractor:
    def __init__(self, function: ir.Operation, rank: int) -> None:
        self._function, self._rank, self._homes = function, rank, _homes(function)
        self._first, self._rows = block_of(function).arguments[0], find_argument(function, "rows")
        self._by_rows = _derived_from(function, [] if self._rows is None else [self._rows])
        # The decoder's first argument is the embedder's result, so the order holds across the two.
        self._latest = self._first

    def _exchange(
        self, name: str, before: ir.Operation, like: ir.Value, sent: ir.Value | None, peer: int | None = None
    ) -> ir.Value:
        """Gives what arrives, which has the sizes of `like`."""
        counted = self._rows if like in self._by_rows else self._first
        received = None if name == SEND_TO else type_of(like)
        op = Exchange(name, counted, self._latest, sent, received, peer).build(Builder(before))
        self._latest = op.results[0]
        return op.results[-1]

    def _sum(self, op: ir.Operation, own: list[int]) -> ir.Value:
        partials, total = [op.operands[at] for at in own], op.results[self._rank]
        if type_of(total).dtype != "f32" or any(shape_of(each) != shape_of(total) for each in partials):
            raise RefusalError(op, "ranks can sum only f32 tensors of one shape")
        return self._exchange(SUM_RANKS, op, total, reduce(Builder(op).add, partials) if partials else None)

    def run(self) -> None:
        ops, rank, homes = ops_in(self._function), self._rank, self._homes
        # Before each op go the crossings of what was made just before it. All is decided before any change.
        made = [block_of(self._function).arguments, *(op.results for op in ops[:-1])]
        crossings = [[each for value in values for each in _crossings(value, homes)] for values in made]
        own_partials = [
            [at for at, each in enumerate(op.operands) if homes.get(each, 0) == rank] for op in ops
        ]
        returned = list(ops[-1].operands)
        totals: dict[ir.Value, ir.Value] = {}
        for op, arriving, own in zip(ops, crossings, own_partials, strict=True):
            for value, source, destination, consumers in arriving:
                if source == rank:
                    self._exchange(SEND_TO, op, value, totals.get(value, value), destination)
                elif destination == rank:
                    received = self._exchange(RECEIVE_FROM, op, value, None, source)
                    for consumer in consumers:
                        consumer.replace_uses_of_with(value, received)
            if name_of(op) == ALL_REDUCE:
                totals[op.results[rank]] = total = self._sum(op, own)
                op.results[rank].replace_all_uses_with(total)
        for at, value in enumerate(returned):
            if rank or self._latest != self._first:
                result = None if rank else ops[-1].operands[at]
                ops[-1].operands[at] = self._exchange(FINISH, ops[-1], value, result)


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
        for function in functions(module):
            for op in ops_in(function, SEND):
                replace_op(op, op.operands[0])  # it then crosses like any other value
            erase_dead_ops(function)
            _Extractor(function, self.rank).run()
            erase_dead_ops(function)  # which by now are all the other ranks' ops
            for op in ops_in(function):
                if DEVICE in op.attributes:
                    del op.attributes[DEVICE]
        del module.attributes[DEVICE_COUNT]
        module.attributes[RANK] = to_attribute(self.rank)
