"""Turns each weight into a global that IREE loads from the parameter archive.

                                           util.global @w = #flow.parameter.named<"model"::"w">
    kvpass.parameter {key = "w"}    =>     util.global.load @w

In a sharded module, each device that uses a weight has a global of its own.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.artifact.manifest import PARAMETER_SCOPE
from kvpass.ir.builder import Builder, device_of
from kvpass.ir.devices import device_name
from kvpass.ir.graph import functions, ops_in, replace_op
from kvpass.ir.parameters import PARAMETER, key_of
from kvpass.ir.symbols import declare_global, load_global
from kvpass.ir.tensors import type_of


@dataclass(frozen=True)
class LowerParameters:
    name: ClassVar[str] = "lower-parameters"

    def run(self, module: ir.Operation) -> None:
        declared: dict[str, ir.Operation] = {}
        for op in (op for function in functions(module) for op in ops_in(function, PARAMETER)):
            builder, tensor, device = Builder(op), type_of(op.result), device_of(op)
            name = key_of(op) if device is None else f"{key_of(op)}.{device_name(device)}"
            if name not in declared:
                named = f'#flow.parameter.named<"{PARAMETER_SCOPE}"::{op.attributes["key"]}>'
                value = ir.Attribute.parse(f"{named} : {tensor.as_builtin()}")
                declared[name] = declare_global(module, name, value, tensor.as_builtin(), device)
            replace_op(op, builder.from_builtin(load_global(builder, declared[name]), tensor))
