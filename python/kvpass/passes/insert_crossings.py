"""Puts an op of ours wherever a value of a sharded module is used on another device.

    %c0 = cat (%a, %b)     on 0         %c0, %c1 = kvpass.all_gather(%a, %b) {devices = [0, 1]}
    %c1 = cat (%a, %b)     on 1    =>
    %y = relu %a           on 1         %y = relu (kvpass.send %a)     on 1

Each goes just before the first use, so no device waits for a value while it has other work. The embeddings
start on the first device. Every device has the other arguments, and computes the constants itself.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder, device_of, to_attribute
from kvpass.ir.devices import (
    ALL_GATHER,
    ALL_REDUCE,
    PIPELINED,
    SEND,
    build_all_gather,
    build_send,
    device_count,
    owners_in,
)
from kvpass.ir.graph import erase_dead_ops, functions, items_of, literal, name_of, ops_in, replace_op
from kvpass.ir.tensors import is_tensor, type_of


def _insert_gathers(function: ir.Operation) -> None:
    owners = owners_in(function)
    copies: dict[tuple[int, tuple[ir.Value, ...]], list[ir.Operation]] = {}
    for op in ops_in(function, "aten.cat"):
        pieces = tuple(items_of(op.operands[0]))
        held_by = {owners.get(piece) for piece in pieces}
        if None not in held_by and len(held_by) > 1:
            copies.setdefault((literal(op.operands[1]) % type_of(op.result).rank, pieces), []).append(op)
    for (axis, _), ops in copies.items():
        # Read again: an earlier gather's result may have replaced a piece.
        pieces = tuple(items_of(ops[0].operands[0]))
        devices = sorted({device_of(op) or 0 for op in ops})
        builder = Builder(ops[0])
        builder.device = None
        results = build_all_gather(builder, pieces, axis, devices)
        for op in ops:
            replace_op(op, results[devices.index(device_of(op) or 0)])
    erase_dead_ops(function)


def _insert_sends(function: ir.Operation) -> None:
    owners = owners_in(function)
    sent: dict[tuple[ir.Value, int], ir.Value] = {}
    for op in ops_in(function):
        if (device := device_of(op)) is None or name_of(op) == SEND:
            continue
        for position, value in enumerate(op.operands):
            if owners.get(value, device) != device and is_tensor(value):
                if (value, device) not in sent:
                    sent[value, device] = build_send(Builder(op), value)
                op.operands[position] = sent[value, device]


@dataclass(frozen=True)
class InsertCrossings:
    name: ClassVar[str] = "insert-crossings"

    def run(self, module: ir.Operation) -> None:
        if device_count(module) == 1:
            return
        for function in functions(module):
            _insert_gathers(function)
            _insert_sends(function)
        if not any(ops_in(function, ALL_REDUCE, ALL_GATHER) for function in functions(module)):
            module.attributes[PIPELINED] = to_attribute(True)
