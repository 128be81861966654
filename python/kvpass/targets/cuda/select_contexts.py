"""Makes a card's CUDA context current before anything is created on that card, in IREE's `hal` IR.

                                                  util.call @cuda_contexts.select(%c1)
    hal.executable.create device(%d1)       =>    hal.executable.create device(%d1)

IREE's driver loads executables and allocates in whichever context is current. The runtime provides the
import. Without it, as under stock tools, the call does nothing, and all the devices must be one card.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.devices import device_name
from kvpass.ir.graph import nested_ops, ops_in, producer
from kvpass.ir.symbols import append_symbols, symbol_name

_SELECT = "cuda_contexts.select"
_IMPORT = f"""
util.func private @{_SELECT}(i32) attributes {{vm.fallback = @keep_context}}
util.func private @keep_context(%device: i32) {{
  util.return
}}
"""
# A queue's allocations are not here: they come from the card's own pool.
_CREATING_OPS = (
    "hal.executable.create",
    "hal.allocator.allocate",
    "hal.allocator.import",
    "io_parameters.load",
)


def _device_name(value: ir.Value) -> str:
    """The global that holds a device, given the device or its allocator."""
    op = producer(value)
    assert op is not None
    return op.attributes["global"].value if op.name == "util.global.load" else _device_name(op.operands[0])


@dataclass(frozen=True)
class SelectContexts:
    name: ClassVar[str] = "select-contexts"

    def run(self, module: ir.Operation) -> None:
        symbols = [symbol_name(op) for op in ops_in(module)]
        if _SELECT in symbols or device_name(1) not in symbols:
            return
        numbers = {device_name(number): number for number in range(len(symbols))}
        for store in nested_ops(module, "util.global.store"):
            # Where several devices use a buffer, IREE's `hal.allocator.select` gives it to the first.
            if (chosen := producer(store.operands[0])) and chosen.name == "hal.allocator.select":
                numbers[store.attributes["global"].value] = numbers[_device_name(chosen.operands[0])]
        append_symbols(module, _IMPORT)
        i32, callee = ir.IntegerType.get_signless(32), ir.FlatSymbolRefAttr.get(_SELECT)
        for op in [op for name in _CREATING_OPS for op in nested_ops(module, name)]:
            builder, number = Builder(op), ir.IntegerAttr.get(i32, numbers[_device_name(op.operands[0])])
            device = builder.create("arith.constant", [i32], [], {"value": number}).result
            builder.create("util.call", [], [device], {"callee": callee})
