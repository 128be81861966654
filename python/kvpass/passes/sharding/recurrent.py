"""The part of `shard` that divides the recurrent ops, and so their state."""

from dataclasses import replace
from itertools import groupby

from iree.compiler import ir

from kvpass.ir.axes import POINTWISE
from kvpass.ir.builder import Builder
from kvpass.ir.experts import PROJECTIONS
from kvpass.ir.graph import ancestors, erase_dead_ops, name_of, ops_in, producer, replace_op, users
from kvpass.ir.index_maps import VIEWS, is_row_per_token, move, numbered
from kvpass.ir.recurrent import CAUSAL_CONV, Convolution, Scan, read_recurrent
from kvpass.ir.tensors import shape_of
from kvpass.passes.sharding.device_assignment import devices_wanting
from kvpass.passes.sharding.selection import Selector
from kvpass.planning.shares import Shares, split_by_shares

Runs = dict[int, range]  # by device


def _gated(heads: ir.Value) -> ir.Value | None:
    """Follows a scan's result through pointwise ops, such as its skip and gate, to the last flat row."""
    value, row = heads, None
    while len(found := users(value)) == 1 and name_of(found[0]) in (*POINTWISE, *VIEWS):
        if numbered(value := found[0].results[0]).size != numbered(heads).size:
            break
        row = value if is_row_per_token(value) else row
    return row


def _after_convolutions(values: list[ir.Value]) -> set[ir.Value]:
    """The values between a convolution and `values`. A device that needs all key heads computes its own."""
    found: set[ir.Value] = set()
    for op in ancestors(values, stop=lambda op: name_of(op) in (CAUSAL_CONV, *PROJECTIONS)):
        if name_of(op) == CAUSAL_CONV or (
            name_of(op) not in PROJECTIONS and not found.isdisjoint(op.operands)
        ):
            found.update(op.results)
    return found


def split_scan(op: ir.Operation, shares: Shares) -> tuple[ir.Operation, Runs]:
    """Splits by heads. Returns the op that joins the devices' results, and each device's range of it."""
    scan = read_recurrent(op)
    assert isinstance(scan, Scan)
    runs = {device: run for device, run in enumerate(split_by_shares(len(scan.numbers), shares)) if run}
    pieces, convolved = [], _after_convolutions([scan.query, scan.key])
    for device, heads in runs.items():
        selector = Selector(op, [device], convolved)
        key_heads = range(heads[0] // scan.group, heads[-1] // scan.group + 1)
        own = {
            name: selector.select(value, 2, key_heads if name in ("query", "key") else heads)
            for name, value in scan.tensors.items()
        }
        pieces.append(replace(scan, held=tuple(heads), **own).build(Builder(op, device)))
    replace_op(op, joined := Builder(op).cat(pieces, 2))
    if (row := _gated(joined)) is None:
        return producer(joined), runs
    # A norm over all heads may follow, which would otherwise keep the gate's projection whole.
    last, width = producer(row), shape_of(joined)[3]
    runs = {device: range(heads.start * width, heads.stop * width) for device, heads in runs.items()}
    if len(runs) > 1:
        gated = Builder(last).cat([Selector(last, [on]).select(row, -1, run) for on, run in runs.items()], -1)
        replace_op(last, row := gated)
    return producer(row), runs


def _channels_taken(user: ir.Operation) -> list[int] | None:
    is_take = name_of(user) in ("aten.slice.Tensor", "aten.index_select")
    taken = move(user, numbered(user.operands[0])) if is_take else None
    return None if taken is None else taken.ravel().tolist()


def _split_convolution(op: ir.Operation, device_of_take: dict[ir.Value, int], shares: Shares) -> None:
    conv, plain = read_recurrent(op), Builder(op)
    assert isinstance(conv, Convolution)
    takes = [
        (user, device_of_take[user.results[0]], taken)
        for user in users(op.result)
        if user.results and user.results[0] in device_of_take and (taken := _channels_taken(user))
    ]
    held = [
        {channel for _, on, taken in takes if on == device for channel in taken}
        for device in range(len(shares))
    ]
    rest = sorted(set(conv.numbers).difference(*held))
    results, places = {}, {}
    for device, run in enumerate(split_by_shares(len(rest), shares)):
        if channels := tuple(sorted(held[device].union(rest[run.start : run.stop]))):
            rows = Selector(op, [device]).select(conv.input, -1, channels)
            bias = None if conv.bias is None else plain.take(conv.bias, 0, channels)
            own = replace(
                conv, input=rows, weight=plain.take(conv.weight, 1, channels), bias=bias, held=channels
            )
            results[device] = own.build(Builder(op, device))
            places[device] = {channel: at for at, channel in enumerate(channels)}

    def taken_on(device: int, channels: list[int]) -> ir.Value:
        return Builder(op, device).take(results[device], 2, [places[device][each] for each in channels])

    for user, device, taken in takes:
        replace_op(user, taken_on(device, taken))
    by_holder = groupby(conv.numbers, lambda channel: next(on for on in places if channel in places[on]))
    replace_op(op, plain.cat([taken_on(device, list(run)) for device, run in by_holder], 2))


def split_convolutions(function: ir.Operation, shares: Shares) -> None:
    """Each device runs a convolution once, for all the channels that its selections take from it.

    The other channels are divided by the shares, and sent where they are wanted.
    """
    if not (ops := ops_in(function, CAUSAL_CONV)):
        return
    wanted = devices_wanting(function)
    device_of_take = {
        user.results[0]: min(wanted[user])
        for op in ops
        for user in users(op.result)
        if len(wanted[user]) == 1
    }
    # Nothing is selected for a device that has all of a scan's heads, but it should have their channels too.
    own_shares = [tuple(share * (device in wanted[op]) for device, share in enumerate(shares)) for op in ops]
    for op, among in zip(reversed(ops), reversed(own_shares), strict=True):
        _split_convolution(op, device_of_take, among)
    erase_dead_ops(function)
