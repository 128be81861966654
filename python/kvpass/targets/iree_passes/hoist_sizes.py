"""Moves a function's arithmetic on sizes that are fixed at load into an initializer, in IREE's `stream` IR.

    %offset = util.global.load immutable @offset
    %low = arith.index_castui %offset                =>    %low = util.global.load immutable @hoisted.0
    stream.cmd.execute { dispatch(%low) }                  stream.cmd.execute { dispatch(%low) }

IREE records commands once and replays them only if each number in them is a constant or an immutable global.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import ancestors, block_of, ops_in, users
from kvpass.ir.symbols import append_symbols, find_function, render
from kvpass.targets.iree_passes.size_arithmetic import determined_by, is_fixed_at_load


@dataclass(frozen=True)
class HoistSizes:
    name: ClassVar[str] = "hoist-sizes"
    function: str = "forward_one"

    def run(self, module: ir.Operation) -> None:
        function = find_function(module, self.function)
        sizes = [
            value
            for value in determined_by(function)
            if not is_fixed_at_load(value.owner.operation)
            and any(user.name.startswith("stream.cmd.") for user in users(value))
        ]
        if not sizes:
            return
        append_symbols(module, render(__package__, "hoisted_sizes.mlir.j2", types=[v.type for v in sizes]))
        builder = Builder(ops_in(ops_in(module)[-1])[-1])
        # IREE records a function's commands at load, in module order, so it must follow the sizes.
        block_of(module).append(function)
        copies: dict[ir.Value, ir.Value] = {}
        for op in ancestors(sizes):
            copy = op.clone(builder.point).operation
            for number, operand in enumerate(op.operands):
                copy.operands[number] = copies[operand]
            copies[op.result] = copy.result
        for number, size in enumerate(sizes):
            symbol = {"global": ir.FlatSymbolRefAttr.get(f"hoisted.{number}")}
            builder.create("util.global.store", [], [copies[size]], symbol)
            attributes = symbol | {"is_immutable": ir.UnitAttr.get()}
            load = Builder(size.owner.operation).create("util.global.load", [size.type], [], attributes)
            size.replace_all_uses_with(load.result)
