"""Turns a sharded function's reductions, sends, lookups and device marks into IREE's transfers."""

from functools import reduce
from itertools import pairwise

from iree.compiler import ir

from kvpass.ir.builder import DEVICE, Builder, device_of
from kvpass.ir.devices import ALL_REDUCE, LOOKUP, SEND, affinity
from kvpass.ir.graph import block_of, erase_dead_ops, ops_in, producer, replace_op, terminator, users
from kvpass.ir.tensors import carries_tokens, is_tensor, shape_of, type_of


def _lower_all_reduce(op: ir.Operation) -> None:
    # Every device adds in the same order, so that their copies of the result stay equal to the last bit.
    replace_op(op, *(reduce(Builder(op, device).add, op.operands) for device in range(len(op.results))))


def _lower_lookup(op: ir.Operation) -> None:
    builder, (table, ids) = Builder(op), op.operands
    own = builder.pointwise("sub.Scalar", ids, op.attributes["first_id"].value, 1)
    clamped = builder.pointwise("clamp", own, 0, shape_of(table)[0] - 1)
    is_held = builder.view(builder.pointwise("eq.Tensor", own, clamped, dtype="i1"), (*shape_of(ids), 1))
    rows = builder.aten("embedding", type_of(op.result), table, clamped, -1, False, False)
    replace_op(op, builder.pointwise("where.ScalarOther", is_held, rows, 0.0))


def _send(builder: Builder, name: str, value: ir.Value) -> ir.Value:
    builtin = builder.to_builtin(value)
    operands = [builtin, *builder.dynamic_sizes(builtin)]
    sent = builder.create(name, [builtin.type], operands, {"target": affinity(builder.device)})
    return builder.from_builtin(sent.result, type_of(value))


def _is_elsewhere(value: ir.Value, device: int | None) -> bool:
    """Arguments are on no device: IREE would import one again for each use, and cut a submission there."""
    return is_tensor(value) and device_of(producer(value)) != device


def _group_by_round(function: ir.Operation) -> dict[ir.Operation | None, int]:
    """Orders the ops by how many exchanges precede them, and within such a round by device.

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
    """By device, the op that a value must pass before it is used there."""
    source, consumers = producer(value), users(value)
    if remote := {device_of(each) or 0 for each in consumers if _is_elsewhere(value, device_of(each))}:
        return dict.fromkeys(sorted(remote), "flow.tensor.transfer")
    if consumers and carries_tokens(value) and all(rounds[each] > rounds[source] for each in consumers):
        # Or IREE would put the work that made it into the later submission, which waits for other devices.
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


def lower_devices(function: ir.Operation) -> None:
    for op in ops_in(function, LOOKUP):  # the module of one rank has these too
        _lower_lookup(op)
    if device_of(terminator(function)) is None:
        return
    for op in ops_in(function, ALL_REDUCE):
        _lower_all_reduce(op)
    for op in ops_in(function, SEND):
        replace_op(op, op.operands[0])  # like any use on another device, it gets a transfer below
    erase_dead_ops(function)
    _insert_transfers(function, _group_by_round(function))
    for op in ops_in(function):
        if DEVICE in op.attributes:
            del op.attributes[DEVICE]
