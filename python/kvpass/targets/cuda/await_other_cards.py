"""Has the host wait for what a submission needs from another card, in IREE's `hal` IR.

    hal.device.queue.copy<%d1> signal(%sent)              hal.device.queue.copy<%d1> signal(%sent)
                                                    =>    hal.fence.await until([%sent])
    hal.device.queue.execute<%d0> wait(%sent)             hal.device.queue.execute<%d0> wait(%sent)

A CUDA queue of IREE's looks at its waiting work only when one of its own semaphores is signalled. So work
that waits for another card's may never start.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.devices import device_name
from kvpass.ir.graph import nested_ops, ops_in, producer, users
from kvpass.ir.symbols import symbol_name

# Allocating and freeing are left out: they already wait on the host.
_SUBMISSIONS = ("execute", "execute.indirect", "copy", "fill", "update", "barrier")
_AWAIT = "hal.fence.await"


def _is_own(fence: ir.Value, device: ir.Value) -> bool:
    op = producer(fence)
    if op is not None and op.name == "hal.fence.join":
        return all(_is_own(each, device) for each in op.operands)
    if op is not None and op.name == "hal.fence.create":
        return op.operands[0] == device
    return op is not None and op.name == "util.null"


def _await(fence: ir.Value, builder: Builder) -> None:
    i32 = ir.IntegerType.get_signless(32)
    for_ever = builder.create("arith.constant", [i32], [], {"value": ir.IntegerAttr.get(i32, -1)}).result
    flags = {"flags": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0)}
    status = builder.create(_AWAIT, [i32], [for_ever, fence], flags).result
    builder.create("util.status.check_ok", [], [status], {"message": "another card's work failed"})


@dataclass(frozen=True)
class AwaitOtherCards:
    name: ClassVar[str] = "await-other-cards"

    def run(self, module: ir.Operation) -> None:
        if device_name(1) not in map(symbol_name, ops_in(module)):
            return
        for op in [op for name in _SUBMISSIONS for op in nested_ops(module, f"hal.device.queue.{name}")]:
            device, _, fence = list(op.operands)[:3]
            waits = [each for each in users(fence) if each.name == _AWAIT and each.block == op.block]
            if not _is_own(fence, device) and not any(each.is_before_in_block(op) for each in waits):
                _await(fence, Builder(op))
