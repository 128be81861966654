"""Finishes sharding: an op without a device is copied to each device that uses its result."""

from collections import defaultdict

from iree.compiler import ir

from kvpass.ir.builder import DEVICE, device_of, to_attribute
from kvpass.ir.devices import ALL_REDUCE
from kvpass.ir.graph import name_of, ops_in, producer, terminator


def _needs_no_device(op: ir.Operation) -> bool:
    """A reduction has a result on every device, and a scalar constant is on none."""
    return name_of(op) == ALL_REDUCE or op.name.startswith("torch.constant.")


def devices_wanting(function: ir.Operation) -> defaultdict[ir.Operation | None, set[int]]:
    """Maps each op to the devices that will run it: its own, or those of its users."""
    end = terminator(function)
    end.attributes[DEVICE] = to_attribute(0)
    wanted: defaultdict[ir.Operation | None, set[int]] = defaultdict(set)
    for op in reversed(ops_in(function)):
        if (device := device_of(op)) is not None:
            wanted[op] = {device}
        for operand in () if _needs_no_device(op) else op.operands:
            wanted[producer(operand)] |= wanted[op]
    return wanted


def place_ops(function: ir.Operation) -> None:
    ops, wanted = ops_in(function), devices_wanting(function)
    copies: dict[tuple[ir.Value, int], ir.Value] = {}
    for op in ops:
        if name_of(op) == ALL_REDUCE:
            copies |= {(op.results[0], device): result for device, result in enumerate(op.results)}
        if _needs_no_device(op):
            continue
        devices = [device_of(op)] if device_of(op) is not None else sorted(wanted[op])
        for device in devices:
            assert device is not None
            copy = op if device_of(op) is not None else op.clone(ir.InsertionPoint(op)).operation
            copy.attributes[DEVICE] = to_attribute(device)
            for position, operand in enumerate(op.operands):
                copy.operands[position] = copies.get((operand, device), operand)
            copies |= {(old, device): new for old, new in zip(op.results, copy.results, strict=True)}
