"""The ops that only a sharded module has, and how the IR names its devices."""

from collections.abc import Sequence

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.tensors import shape_of, type_of

# One partial sum from each device that has one; one result for each device, all the same total.
ALL_REDUCE = "kvpass.all_reduce"
# Its operand, which another device has, on the op's own device.
SEND = "kvpass.send"
# An embedding in the rows of a table from `first_id` on: zeros for the ids that it lacks.
LOOKUP = "kvpass.lookup"
DEVICE_COUNT = "kvpass.devices"


def device_count(module: ir.Operation) -> int:
    return int(module.attributes[DEVICE_COUNT].value) if DEVICE_COUNT in module.attributes else 1


def device_name(device: int) -> str:
    return f"d{device}"


def affinity(device: int | None) -> ir.Attribute | None:
    return None if device is None else ir.Attribute.parse(f"#hal.device.promise<@{device_name(device)}>")


def build_all_reduce(builder: Builder, partials: Sequence[ir.Value], devices: int) -> ir.Value:
    return builder.custom(ALL_REDUCE, [type_of(partials[0])] * devices, partials).results[0]


def build_send(builder: Builder, value: ir.Value) -> ir.Value:
    return builder.custom(SEND, [type_of(value)], [value]).result


def build_lookup(builder: Builder, table: ir.Value, ids: ir.Value, first_id: int) -> ir.Value:
    result = type_of(table).with_shape([*shape_of(ids), shape_of(table)[1]])
    return builder.custom(LOOKUP, [result], [table, ids], first_id=first_id).result
