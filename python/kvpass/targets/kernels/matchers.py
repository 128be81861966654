"""Recognises the norms and activations that fuse into a kernel. Nothing here changes the IR."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from kvpass.ir.graph import literal, name_of, produced_by
from kvpass.ir.index_maps import is_in_order, is_row_per_token, origin, origins
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import is_tensor, shape_of, type_of
from kvpass.targets.kernels.abi import Activation, NormKind

_ACTIVATIONS = {
    ("aten.silu",): Activation.SILU,
    ("aten.relu",): Activation.RELU,
    ("aten.gelu", "none"): Activation.GELU,
    ("aten.gelu", "tanh"): Activation.GELU_TANH,
}


def both_orders(op: ir.Operation | None) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The two operands of a product, or of a sum without `alpha`, each way round."""
    if op is not None and (len(op.operands) == 2 or literal(op.operands[2]) == 1):
        yield op.operands[0], op.operands[1]
        yield op.operands[1], op.operands[0]


def plain_row(row: ir.Value) -> ir.Value:
    """The earliest value with the same bytes as a row per token, so that no view needs computing."""
    if not is_row_per_token(row):
        return row
    return [
        each for each, elements in origins(row) if is_row_per_token(each) and is_in_order(each, elements)
    ][-1]


@dataclass(frozen=True)
class Norm:
    kind: NormKind
    source: ir.Value
    weights: list[ir.Value]  # the scale, then any shift; none if it only normalises
    epsilon: float


def _is_last_axis(dims: ir.Value, of: ir.Value) -> bool:
    return literal(dims) in (-1, type_of(of).rank - 1, [-1], [type_of(of).rank - 1])


def _rms_epsilon(source: ir.Value, factor: ir.Value) -> float | None:
    """Matches factor = rsqrt(mean(source^2) + epsilon) along the last axis, and returns epsilon."""
    root = produced_by(factor, "aten.rsqrt", "aten.pow.Tensor_Scalar")
    if root is None or (len(root.operands) == 2 and literal(root.operands[1]) != -0.5):
        return None
    shifted = produced_by(root.operands[0], "aten.add.Scalar")
    if (
        shifted is None
        or literal(shifted.operands[2]) != 1
        or not isinstance(literal(shifted.operands[1]), float)
    ):
        return None
    mean = produced_by(shifted.operands[0], "aten.mean.dim")
    if mean is None or not _is_last_axis(mean.operands[1], source) or literal(mean.operands[2]) is not True:
        return None
    square = produced_by(mean.operands[0], "aten.pow.Tensor_Scalar")
    is_square = square is not None and square.operands[0] == source and literal(square.operands[1]) == 2
    return literal(shifted.operands[1]) if is_square else None


def match_norm(value: ir.Value) -> Norm | None:
    """An RMS or layer norm along the last axis."""

    def are_weights(*weights: ir.Value) -> bool:
        return all(
            is_tensor(each) and shape_of(each) == shape_of(value)[-1:] and is_constant(each)
            for each in weights
        )

    if op := produced_by(value, "aten.layer_norm", "aten.rms_norm"):
        kind, count = (NormKind.LAYER, 2) if name_of(op) == "aten.layer_norm" else (NormKind.RMS, 1)
        weights, epsilon = list(op.operands)[2 : 2 + count], literal(op.operands[2 + count])
        return (
            Norm(kind, op.operands[0], weights, epsilon)
            if are_weights(*weights) and isinstance(epsilon, float)
            else None
        )
    for weight, normalised in both_orders(produced_by(value, "aten.mul.Tensor")):
        for source, factor in both_orders(produced_by(normalised, "aten.mul.Tensor")):
            epsilon = _rms_epsilon(source, factor)
            if epsilon is not None and are_weights(weight) and type_of(source) == type_of(value):
                return Norm(NormKind.RMS, source, [weight], epsilon)
    for source, factor in both_orders(produced_by(value, "aten.mul.Tensor")):
        if (epsilon := _rms_epsilon(source, factor)) is not None and type_of(source) == type_of(value):
            return Norm(NormKind.RMS, source, [], epsilon)
    return None


def match_activation(value: ir.Value) -> tuple[Activation, ir.Value]:
    """The activation that made a value, and its input; the identity if there is none."""
    if op := produced_by(value, "aten.silu", "aten.relu", "aten.gelu"):
        form = (name_of(op), *map(literal, op.operands[1:]))
        if form in _ACTIVATIONS:
            return _ACTIVATIONS[form], op.operands[0]
    return Activation.IDENTITY, value


@dataclass(frozen=True, eq=False)
class Heads:
    """Heads that are made of one value's elements: [head][column] numbers them within a token."""

    source: ir.Value
    elements: np.ndarray

    @staticmethod
    def of(value: ir.Value) -> "Heads":
        source, elements = origin(value)
        return Heads(source, elements.reshape(-1, shape_of(value)[-1]))

    @property
    def is_whole_source(self) -> bool:
        return shape_of(self.source)[-1] == self.elements.shape[1] and is_in_order(self.source, self.elements)
