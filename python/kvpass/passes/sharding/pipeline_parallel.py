"""Pipeline parallelism: gives each device a run of whole layers.

    %x1 = layer %x0          %x1 = layer %x0                 on 0
    %x2 = layer %x1    =>    %x2 = layer (kvpass.send %x1)   on 1
    return head %x2          return head (kvpass.send %x2)   on 0

The IR has no layers, only attention and recurrent ops. Between two of those, the cut goes to the last place
where fewest numbers cross it, which is the residual stream after the MLP.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from iree.compiler import ir

from kvpass.errors import KVPassError
from kvpass.ir.attention import ATTENTION, Attention
from kvpass.ir.builder import DEVICE, Builder, device_of, to_attribute
from kvpass.ir.devices import build_send
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.experts import PROJECTIONS
from kvpass.ir.graph import LIST, block_of, items_of, name_of, ops_in, producer, tensor_operands
from kvpass.ir.recurrent import RECURRENT, SCANS
from kvpass.ir.tensors import DYNAMIC, carries_tokens, is_tensor, shape_of, type_of
from kvpass.planning.shares import Shares
from kvpass.planning.stages import place_blocks


def _blocks(ops: Sequence[ir.Operation]) -> list[list[int]]:
    """Groups the attention and recurrent ops' indices. A block's ops are parallel, as in some hybrids."""
    names = [name_of(op) for op in ops]
    stateful = (ATTENTION, *(RECURRENT if set(names).isdisjoint(SCANS) else SCANS))
    blocks: list[list[int]] = []
    following: set[ir.Value] = set()  # what depends on the latest block
    for at, op in enumerate(ops):
        follows = not following.isdisjoint(op.operands)
        if names[at] in stateful:
            if follows or not blocks:
                blocks.append([])
                following.clear()
            blocks[-1].append(at)
        if follows or names[at] in stateful:
            following.update(op.results)
    return blocks


def _first_read(ops: Sequence[ir.Operation], blocks: list[list[int]]) -> list[int]:
    """For each block, the earliest whose cache it reads."""
    owners, found = [], list(range(len(blocks)))
    for number, block in enumerate(blocks):
        for op in (ops[at] for at in block if name_of(ops[at]) == ATTENTION):
            if (layer := Attention.read(op).reads_layer) is None:
                owners.append(number)
            elif layer < len(owners):
                found[number] = min(found[number], owners[layer])
            else:
                raise RefusalError(op, f"attention reads layer {layer}, which has no cache before it")
    return found


def _live_ranges(function: ir.Operation, ops: Sequence[ir.Operation]) -> dict[ir.Value, range]:
    """The live range of each value that depends on the embeddings. Any device can compute the others."""
    live_ranges = {
        each: range(0)
        for each in block_of(function).arguments
        if carries_tokens(each) and type_of(each).dtype == "f32"
    }
    for at, op in enumerate(ops):
        used = [each for each in tensor_operands(op) if each in live_ranges]
        live_ranges |= {each: range(live_ranges[each].start, at + 1) for each in used}
        if used or name_of(op) in (ATTENTION, *RECURRENT):
            live_ranges |= {each: range(at + 1, at + 1) for each in op.results if is_tensor(each)}
    return live_ranges


def _crossing_widths(live_ranges: dict[ir.Value, range], count: int) -> list[int]:
    """For each op, how many elements for each token are live just before it."""
    changes = [0] * (count + 1)
    for value, live in live_ranges.items():
        width = prod(size for size in shape_of(value) if size != DYNAMIC)
        changes[live.start] += width
        changes[live.stop] -= width
    return list(accumulate(changes))


def _insert_sends(ops: Sequence[ir.Operation]) -> None:
    sent: dict[tuple[ir.Value, int], ir.Value] = {}

    def arrived(value: ir.Value, before: ir.Operation, device: int) -> ir.Value:
        if not is_tensor(value) or device_of(producer(value)) in (None, device):
            return value
        if (value, device) not in sent:
            sent[value, device] = build_send(Builder(before), value)
        return sent[value, device]

    for op in ops:
        if (device := device_of(op)) is not None:
            for position, operand in enumerate(op.operands):
                if (items := [arrived(each, op, device) for each in items_of(operand)]) != items_of(operand):
                    op.operands[position] = items[0] if is_tensor(operand) else Builder(op).value(items)


def split_layers(function: ir.Operation, shares: Shares) -> list[int]:
    """Returns each block's device. The output head is on the first, as the embedding may be tied to it."""
    ops = ops_in(function)
    blocks, live_ranges = _blocks(ops), _live_ranges(function, ops)
    first_read = _first_read(ops, blocks)
    try:
        devices = place_blocks(first_read, shares)
    except KVPassError as error:
        raise RefusalError(function, str(error)) from error
    last = blocks[-1][-1]
    head = max((at for at in range(last, len(ops)) if name_of(ops[at]) in PROJECTIONS), default=len(ops) - 1)
    widths, device_from = _crossing_widths(live_ranges, len(ops)), {}
    for before, after, device in zip(blocks, [*blocks[1:], [head]], [*devices[1:], 0], strict=True):
        device_from[min(range(after[0], before[-1], -1), key=widths.__getitem__)] = device
    device = 0
    for at, op in enumerate(ops):
        device = device_from.get(at, device)
        if name_of(op) != LIST and any(each in live_ranges for each in [*tensor_operands(op), *op.results]):
            op.attributes[DEVICE] = to_attribute(device)
    _insert_sends(ops)
    return devices
