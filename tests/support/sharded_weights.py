"""What each device holds of the weights, by the IR that `shard` has made."""

from collections import Counter
from math import prod

from iree.compiler import ir

import kvpass
from kvpass.ir.builder import device_of
from kvpass.ir.graph import ancestors, functions, ops_in, tensor_operands
from kvpass.ir.parameters import is_constant, parameter_keys
from kvpass.ir.pass_manager import mlir_context
from kvpass.ir.tensors import is_tensor, shape_of


def _expression(value):
    """Of a constant, if it is made of weights. Equal expressions are stored once."""
    steps = frozenset(
        (op.name, *(str(op.attributes[name]) for name in op.attributes)) for op in ancestors([value])
    )
    return steps if parameter_keys([value]) else None


def weight_bytes_by_device(checkpoint, folder, **placement):
    """Of an f32 checkpoint. A table that is also the output head counts once."""
    kvpass.export_model(checkpoint, folder, compile_to="passes", kv_dtype="f32", **placement)
    with mlir_context():
        module = ir.Module.parse((folder / "model.passes.mlir").read_text())
        held = {
            (device_of(op), keys, shape_of(operand))
            for function in functions(module.operation)
            for op in ops_in(function)
            if op.results and is_tensor(op.results[0]) and not is_constant(op.results[0])
            for operand in tensor_operands(op)
            if is_constant(operand) and (keys := _expression(operand))
        }
    sizes = Counter()
    for device, _, shape in held:
        sizes[device] += 4 * prod(shape)
    return [sizes[device] for device in range(max(sizes) + 1)]
