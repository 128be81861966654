"""Turns a sharded function's reductions, lookups and device marks into IREE's transfers."""

from functools import reduce

from iree.compiler import ir

from kvpass.ir.builder import DEVICE, Builder, device_of
from kvpass.ir.devices import ALL_REDUCE, LOOKUP, affinity
from kvpass.ir.graph import erase_dead_ops, ops_in, producer, replace_op
from kvpass.ir.tensors import is_tensor, shape_of, type_of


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


def _transfer(builder: Builder, value: ir.Value) -> ir.Value:
    builtin = builder.to_builtin(value)
    operands = [builtin, *builder.dynamic_sizes(builtin)]
    moved = builder.create(
        "flow.tensor.transfer", [builtin.type], operands, {"target": affinity(builder.device)}
    )
    return builder.from_builtin(moved.result, type_of(value))


def lower_devices(function: ir.Operation) -> None:
    for op in ops_in(function, ALL_REDUCE):
        _lower_all_reduce(op)
    for op in ops_in(function, LOOKUP):
        _lower_lookup(op)
    erase_dead_ops(function)
    arrived: dict[tuple[ir.Value, int], ir.Value] = {}
    for op in ops_in(function):
        if (device := device_of(op)) is None:
            continue
        for position, operand in enumerate(op.operands):
            # Arguments arrive on device 0.
            if is_tensor(operand) and (device_of(producer(operand)) or 0) != device:
                if (operand, device) not in arrived:
                    arrived[operand, device] = _transfer(Builder(op), operand)
                op.operands[position] = arrived[operand, device]
    for op in ops_in(function):
        if DEVICE in op.attributes:
            del op.attributes[DEVICE]
