"""Hands the kernels the projections that have a matrix for each expert, or for each head."""

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder, device_of
from kvpass.ir.experts import EXPERT_LINEAR, is_head_projection
from kvpass.ir.graph import erase_if_dead, name_of, produced_by, producer, replace_op, users
from kvpass.ir.index_maps import numbered, origin
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DYNAMIC, TensorType, is_tensor, shape_of, type_of
from kvpass.targets.kernels import abi
from kvpass.targets.kernels.abi import Activation
from kvpass.targets.kernels.dispatch import KernelCalls
from kvpass.targets.kernels.matchers import both_orders, match_activation
from kvpass.targets.kernels.packing import Columns, biases_of, pack_biases, weight_of


def _columns(value: ir.Value, device: int | None) -> Columns | None:
    """The projection that a value is cut from, if all of a token's choices get the same columns."""
    source, elements = origin(value)
    op = produced_by(source, EXPERT_LINEAR)
    if op is None or device_of(op) != device or shape_of(value)[:-1] != shape_of(source)[:-1]:
        return None
    if not all(is_constant(each) for each in op.operands[1:3] if is_tensor(each)):
        return None
    columns = elements[0, 0] % shape_of(source)[-1]
    return (op, columns) if np.array_equal(numbered(source)[..., columns], elements) else None


def _match(op: ir.Operation) -> tuple[list[Columns], Activation] | None:
    device = device_of(op)
    if name_of(op) == EXPERT_LINEAR:
        return ([whole], Activation.IDENTITY) if (whole := _columns(op.result, device)) else None
    for activated, up in both_orders(op) if name_of(op) == "aten.mul.Tensor" else ():
        activation, gate = match_activation(activated)
        if activation == Activation.IDENTITY or type_of(gate) != type_of(up) or len(users(activated)) > 1:
            continue
        first, second = _columns(gate, device), _columns(up, device)
        if first and second and all(first[0].operands[at] == second[0].operands[at] for at in (0, 3)):
            return [first, second], activation
    return None


def _call(
    builder: Builder,
    calls: KernelCalls,
    inputs: dict[str, ir.Value | None],
    weights: list[ir.Value],
    result: TensorType,
    activation: Activation = Activation.IDENTITY,
) -> ir.Value:
    assert inputs["input"] is not None
    weight, described = calls.packer.pack(builder, weights)
    matrices, width, depth = shape_of(weights[0])
    constants = {
        "depth": depth,
        "width": width,
        **described,
        "activation": activation,
        "gated": len(weights) == 2,
        "matrices": matrices,
        "choices": result.shape[-2],
        "input_rows": shape_of(inputs["input"])[-2],
    }
    return calls.project(builder, abi.EXPERT_LINEAR, inputs | {"weight": weight}, constants, result)


def offload_experts(op: ir.Operation, calls: KernelCalls) -> bool:
    """Replaces `op` if it is the last op of such a projection."""
    if is_head_projection(op):
        builder, (_, heads, _, width) = Builder(op), shape_of(op.result)
        weight = builder.permute(op.operands[1], [0, 2, 1])
        if calls.packer.would_widen(weight):  # left to generated code, which reads it transposed or not
            erase_if_dead(producer(weight))
            return False
        inputs = {"input": builder.permute(op.operands[0], [0, 2, 1, 3])}
        by_token = _call(builder, calls, inputs, [weight], TensorType((1, DYNAMIC, heads, width)))
        replace_op(op, builder.permute(by_token, [0, 2, 1, 3]))
        return True
    if (found := _match(op)) is None:
        return False
    builder, (parts, activation) = Builder(op), found
    source, _, _, experts = parts[0][0].operands
    biases = biases_of(builder, parts)
    inputs = {"input": source, "experts": experts, "bias": pack_biases(builder, biases) if biases else None}
    weights = [weight_of(builder, part) for part in parts]
    replace_op(op, _call(builder, calls, inputs, weights, type_of(op.result), activation))
    return True
