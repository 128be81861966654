"""Hands projections and embeddings to the kernels, with what fuses before and after them."""

from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder, device_of
from kvpass.ir.devices import LOOKUP
from kvpass.ir.graph import name_of, produced_by, replace_op, users
from kvpass.ir.index_maps import is_row_per_token, origin, origins
from kvpass.ir.parameters import are_quantised_alike, is_constant
from kvpass.ir.tensors import DYNAMIC, carries_tokens, is_tensor, shape_of, type_of
from kvpass.targets.kernels import abi
from kvpass.targets.kernels.abi import Activation, NormKind
from kvpass.targets.kernels.dispatch import KernelCalls
from kvpass.targets.kernels.matchers import both_orders, match_activation, match_norm, plain_row
from kvpass.targets.kernels.packing import Columns, biases_of, norm_weights_of, pack_biases, weight_of


@dataclass(frozen=True)
class _Projection:
    parts: list[Columns]  # one, or a gate and its up projection
    activation: Activation = Activation.IDENTITY
    residual: ir.Value | None = None


def fits_kernel(linear: ir.Operation) -> bool:
    source, weight, bias = linear.operands
    are_constant = is_constant(weight) and (not is_tensor(bias) or is_constant(bias))
    is_fixed_size = not carries_tokens(source) and type_of(source).rank > 1 and not is_constant(source)
    return (is_row_per_token(source) or is_fixed_size) and type_of(source).dtype == "f32" and are_constant


def _columns(value: ir.Value, device: int | None) -> Columns | None:
    """The projection that a row is cut from, if it is on this device."""
    if not is_row_per_token(value):
        return None
    source, columns = origin(value)
    linear = produced_by(source, "aten.linear")
    if linear is None or not fits_kernel(linear):
        return None
    return (linear, columns) if device_of(linear) == device else None


def _is_only_use(value: ir.Value) -> bool:
    """Fusing a value that others need too would compute it twice."""
    return all(len(users(each)) == 1 for each, _ in origins(value))


def _match(op: ir.Operation) -> _Projection | None:
    device, name = device_of(op), name_of(op)
    if name == "aten.linear":
        return _Projection([(op, np.arange(shape_of(op.result)[-1]))]) if fits_kernel(op) else None
    if name == "aten.add.Tensor":
        for residual, projected in both_orders(op):
            is_same_type = type_of(residual) == type_of(projected) == type_of(op.result)
            if is_same_type and _is_only_use(projected) and (columns := _columns(projected, device)):
                return _Projection([columns], residual=plain_row(residual))
        return None
    if name == "aten.mul.Tensor":
        for activated, up in both_orders(op):
            activation, gate = match_activation(activated)
            parts = [_columns(gate, device), _columns(up, device)]
            if (
                activation == Activation.IDENTITY
                or type_of(gate) != type_of(up)
                or not parts[0]
                or not parts[1]
            ):
                continue
            sources, weights = ([parts[0][0].operands[at], parts[1][0].operands[at]] for at in (0, 1))
            if sources[0] == sources[1] and len(users(activated)) == 1 and are_quantised_alike(weights):
                return _Projection([parts[0], parts[1]], activation)
        return None
    activation, source = match_activation(op.results[0])
    if activation != Activation.IDENTITY and _is_only_use(source) and (columns := _columns(source, device)):
        return _Projection([columns], activation)
    return None


def offload_linear(op: ir.Operation, calls: KernelCalls) -> bool:
    """Replaces `op` if it is the last op of a projection."""
    projection = _match(op)
    if projection is None:
        return False
    builder = Builder(op)
    source = plain_row(projection.parts[0][0].operands[0])
    norm = match_norm(source)
    weight, described = calls.packer.pack(builder, [weight_of(builder, part) for part in projection.parts])
    biases = biases_of(builder, projection.parts)
    inputs = {
        "input": plain_row(norm.source) if norm else source,
        "norm_weights": norm_weights_of(builder, norm) if norm else None,
        "weight": weight,
        "bias": pack_biases(builder, biases) if biases else None,
        "residual": projection.residual,
    }
    constants = {
        "depth": shape_of(source)[-1],
        "width": shape_of(op.result)[-1],
        **described,
        "norm": norm.kind if norm else NormKind.NONE,
        "activation": projection.activation,
        "gated": len(projection.parts) == 2,
        "epsilon": norm.epsilon if norm else 0.0,
    }
    replace_op(op, calls.project(builder, abi.LINEAR, inputs, constants, type_of(op.result)))
    return True


def offload_embedding(op: ir.Operation, calls: KernelCalls) -> bool:
    """The table is packed like a projection, so a tied output head is the same stored tensor."""
    table, ids = op.operands[:2]
    is_one_id_per_token = [size for size in shape_of(ids) if size != 1] == [DYNAMIC]
    if (
        not is_one_id_per_token
        or type_of(ids).dtype != "si64"
        or type_of(table).dtype != "f32"
        or not is_constant(table)
    ):
        return False
    builder = Builder(op)
    weight, described = calls.packer.pack(builder, [table])
    constants = {
        "depth": shape_of(table)[1],
        "first_id": op.attributes["first_id"].value if name_of(op) == LOOKUP else 0,
        "rows": shape_of(table)[0],
        **described,
    }
    inputs = {"ids": ids, "weight": weight}
    replace_op(op, *calls.call(builder, abi.EMBEDDING, inputs, constants, {"out": type_of(op.result)}))
    return True
