"""The ops that only a sharded module has, and how the IR names its devices."""

from collections.abc import Sequence

from iree.compiler import ir

from kvpass.ir.builder import Builder, device_of, from_attribute
from kvpass.ir.graph import block_of, name_of, ops_in
from kvpass.ir.signature import find_argument
from kvpass.ir.tensors import shape_of, type_of

# One partial sum from each device that has one; one result for each device, all the same total.
ALL_REDUCE = "kvpass.all_reduce"
# Pieces from several devices, joined along `axis`; one result for each of `devices`.
ALL_GATHER = "kvpass.all_gather"
# Its operand, which another device has, on the op's own device.
SEND = "kvpass.send"
# An embedding in the rows of a table from `first_id` on: zeros for the ids that it lacks.
LOOKUP = "kvpass.lookup"
DEVICE_COUNT = "kvpass.devices"
# Marks pipeline parallelism: the devices only send, so one can start the next call before the others finish.
PIPELINED = "kvpass.pipelined"


def device_count(module: ir.Operation) -> int:
    return int(module.attributes[DEVICE_COUNT].value) if DEVICE_COUNT in module.attributes else 1


def device_name(device: int) -> str:
    return f"d{device}"


def affinity(device: int | None) -> ir.Attribute | None:
    return None if device is None else ir.Attribute.parse(f"#hal.device.promise<@{device_name(device)}>")


def build_all_reduce(builder: Builder, partials: Sequence[ir.Value], devices: int) -> ir.Value:
    return builder.custom(ALL_REDUCE, [type_of(partials[0])] * devices, partials).results[0]


def build_all_gather(
    builder: Builder, pieces: Sequence[ir.Value], axis: int, devices: Sequence[int]
) -> list[ir.Value]:
    whole = type_of(pieces[0]).with_size(axis, sum(shape_of(piece)[axis] for piece in pieces))
    return list(
        builder.custom(ALL_GATHER, [whole] * len(devices), pieces, axis=axis, devices=devices).results
    )


def result_devices(op: ir.Operation) -> Sequence[int | None]:
    name = name_of(op)
    if name == ALL_GATHER:
        return list(from_attribute(op.attributes["devices"]))
    return range(len(op.results)) if name == ALL_REDUCE else [device_of(op)] * len(op.results)


def derived_from(function: ir.Operation, sources: Sequence[ir.Value]) -> set[ir.Value]:
    """The forward slice: `sources`, and every value that depends on them."""
    found = set(sources)
    for op in ops_in(function):
        if not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def owners_in(function: ir.Operation) -> dict[ir.Value, int]:
    """Maps each value that only one device has to that device. Any device can recompute the others."""
    totals = [result for op in ops_in(function, ALL_REDUCE) for result in op.results]
    varying = derived_from(function, [*block_of(function).arguments, *totals])
    embeddings = find_argument(function, "embeddings")
    owners = {} if embeddings is None else {embeddings: 0}
    for op in ops_in(function):
        if op.results and op.results[0] in varying:
            placed = zip(op.results, result_devices(op), strict=True)
            owners |= {result: device for result, device in placed if device is not None}
    return owners


def build_send(builder: Builder, value: ir.Value) -> ir.Value:
    return builder.custom(SEND, [type_of(value)], [value]).result


def build_lookup(builder: Builder, table: ir.Value, ids: ir.Value, first_id: int) -> ir.Value:
    result = type_of(table).with_shape([*shape_of(ids), shape_of(table)[1]])
    return builder.custom(LOOKUP, [result], [table, ids], first_id=first_id).result
