"""Moves a reduction between devices past the linear ops that follow it, so that less is sent less often.

sum (all_reduce(%a0, %a1) * %w) + all_reduce(%b0, %b1)    =>    all_reduce(sum(%a0 * %w) + %b0, ...)
"""

from iree.compiler import ir

from kvpass.ir.builder import DEVICE, Builder, device_of, to_attribute
from kvpass.ir.devices import ALL_REDUCE, build_all_reduce
from kvpass.ir.graph import name_of, ops_in, produced_by, producer, replace_op
from kvpass.ir.index_maps import VIEWS

_LINEAR_IN_EACH_OPERAND = (*VIEWS, "aten.sum.dim_IntList", "aten.mul.Tensor", "aten.mul.Scalar")


def _partials(value: ir.Value) -> dict[int | None, ir.Value]:
    """Each device's partial sum, if the value is an all-reduce with one use; otherwise empty."""
    reduction = produced_by(value, ALL_REDUCE)
    if reduction is None or len(list(value.uses)) > 1:
        return {}
    return {device_of(producer(partial)): partial for partial in reduction.operands}


def _on_each_device(op: ir.Operation, partials: dict[int, dict[int | None, ir.Value]]) -> list[ir.Value]:
    results = []
    for device in next(iter(partials.values())):
        copy = op.clone(ir.InsertionPoint(op)).operation
        copy.attributes[DEVICE] = to_attribute(device)
        for position, by_device in partials.items():
            copy.operands[position] = by_device[device]
        results.append(copy.result)
    return results


def delay_reductions(function: ir.Operation, devices: int) -> None:
    for op in ops_in(function, *_LINEAR_IN_EACH_OPERAND, "aten.add.Tensor"):
        partials = {at: found for at, operand in enumerate(op.operands) if (found := _partials(operand))}
        if name_of(op) == "aten.add.Tensor":
            can_move = len(partials) == 2 and partials[0].keys() == partials[1].keys()
        else:
            can_move = len(partials) == 1
        if can_move and device_of(op) is None:
            replace_op(op, build_all_reduce(Builder(op), _on_each_device(op, partials), devices))
