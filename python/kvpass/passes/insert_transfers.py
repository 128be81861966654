"""Turns a sharded module's device marks into IREE's transfers.

    %a = relu %x    on 0          %a = relu %x
    %b = tanh %a    on 1    =>    %b = tanh (flow.tensor.transfer %a to @d1)

IREE infers each op's device from those. The marks are gone afterwards, so this is the last pass to need them.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import DEVICE, Builder, device_of
from kvpass.ir.devices import affinity
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import block_of, functions, name_of, ops_in, producer, terminator, users
from kvpass.ir.tensors import carries_tokens, is_tensor, type_of


def _send(builder: Builder, name: str, value: ir.Value) -> ir.Value:
    builtin = builder.to_builtin(value)
    operands = [builtin, *builder.dynamic_sizes(builtin)]
    sent = builder.create(name, [builtin.type], operands, {"target": affinity(builder.device)})
    return builder.from_builtin(sent.result, type_of(value))


def _is_elsewhere(value: ir.Value, device: int | None) -> bool:
    """Arguments count too: without a transfer, IREE imports one at each use and ends a submission there."""
    return is_tensor(value) and device_of(producer(value)) != device


def _group_by_round(function: ir.Operation) -> dict[ir.Operation | None, int]:
    """Orders the ops by how many transfers precede them, and within such a round by device.

    IREE cuts a block into submissions greedily, and makes many small ones of interleaved devices.
    """
    ops = ops_in(function)
    rounds: dict[ir.Operation | None, int] = {None: -1}
    for op in ops:
        arrivals = (rounds[producer(each)] + _is_elsewhere(each, device_of(op)) for each in op.operands)
        rounds[op] = -1 if device_of(op) is None else max([0, *arrivals])
    for op in sorted(ops[:-1], key=lambda op: (rounds[op], device_of(op))):
        op.move_before(ops[-1])
    return rounds


def _sends_of(value: ir.Value, rounds: dict[ir.Operation | None, int]) -> dict[int, str]:
    """Maps each device to the transfer or barrier that the value needs before it is used there."""
    source, consumers = producer(value), users(value)
    if remote := {device_of(each) or 0 for each in consumers if _is_elsewhere(value, device_of(each))}:
        return dict.fromkeys(sorted(remote), "flow.tensor.transfer")
    if consumers and carries_tokens(value) and all(rounds[each] > rounds[source] for each in consumers):
        # Without it, IREE moves the producer into the later submission, which waits for other devices.
        return {device_of(source) or 0: "flow.tensor.barrier"}
    return {}


def _insert_transfers(function: ir.Operation, rounds: dict[ir.Operation | None, int]) -> None:
    ops = ops_in(function)
    # Each goes straight after its producer, whose submission then carries the copy.
    places = [(argument, ops[0]) for argument in block_of(function).arguments]
    places += [(result, following) for op, following in pairwise(ops) for result in op.results]
    # Decided before any change, because an op's hash changes with its operands.
    for value, following, sends in [(*place, _sends_of(place[0], rounds)) for place in places]:
        consumers = users(value)
        for device, name in sends.items():
            sent = _send(Builder(following, device), name, value)
            for consumer in consumers:
                if device_of(consumer) == device:
                    consumer.replace_uses_of_with(value, sent)


@dataclass(frozen=True)
class InsertTransfers:
    name: ClassVar[str] = "insert-transfers"

    def run(self, module: ir.Operation) -> None:
        sharded = [each for each in functions(module) if device_of(terminator(each)) is not None]
        for op in (op for function in sharded for op in ops_in(function)):
            if name_of(op).startswith("kvpass."):
                raise RefusalError(op, f"{name_of(op)} still needs its device; lower it before {self.name}")
        for function in sharded:
            _insert_transfers(function, _group_by_round(function))
            for op in ops_in(function):
                if DEVICE in op.attributes:
                    del op.attributes[DEVICE]
