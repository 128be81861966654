"""Products with weights become `linear`, and functions that are written out become one op."""

import math
from functools import reduce

import numpy as np
from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.evaluate import evaluate
from kvpass.ir.graph import UNKNOWN, ancestors, literal, name_of, produced_by, producer, users
from kvpass.ir.lazy_torch import torch
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DYNAMIC, is_tensor, shape_of, type_of
from kvpass.passes.patterns import Pattern, Replacement, for_each

# Smooth, so that two expressions of them which agree on a grid agree between its points.
_SMOOTH = {f"aten.{name}" for name in ("add.Scalar", "add.Tensor", "mul.Scalar", "mul.Tensor", "div.Scalar")}
_SMOOTH |= {"aten.pow.Tensor_Scalar", "aten.tanh", "aten.erf"}
_MAX_STREAMS = 8
_LARGEST = float(np.finfo(np.float32).max)


def _times_one(op: ir.Operation) -> Replacement:
    return (
        [op.operands[0]] if literal(op.operands[1]) == 1 and op.operands[0].type == op.result.type else None
    )


def _bitwise(op: ir.Operation) -> Replacement:
    name = name_of(op).replace("aten.__", "bitwise_").replace("__", "")
    return [Builder(op).aten(name, type_of(op.result), *op.operands)]


def _as_linear(op: ir.Operation, left: ir.Value, right: ir.Value, bias: ir.Value | None) -> Replacement:
    if type_of(right).rank != 2 or not is_constant(right):
        return None
    return [Builder(op).linear(left, Builder(op).permute(right, [1, 0]), bias)]


def _matmul(op: ir.Operation) -> Replacement:
    return _as_linear(op, op.operands[0], op.operands[1], None) or _weight_first(op) or _mixing(op)


def _weight_first(op: ir.Operation) -> Replacement:
    """`weight @ x`, where x has a column for each token."""
    builder, (weight, columns) = Builder(op), op.operands
    if (
        type_of(weight).rank != 2
        or type_of(columns).rank < 2
        or shape_of(columns)[-1] != DYNAMIC
        or not is_constant(weight)
    ):
        return None
    *others, depth, tokens = range(type_of(columns).rank)
    order = [*others, tokens, depth]
    return [builder.permute(builder.linear(builder.permute(columns, order), weight, None), order)]


def _mixing(op: ir.Operation) -> Replacement:
    """A matmul with a tiny matrix for each token, which mixes residual streams, becomes a weighted sum."""
    builder, result, (left, right) = Builder(op), type_of(op.result), op.operands
    is_by_token = len(result.dynamic_axes) == 1 and DYNAMIC in result.shape[:-2]
    if not is_by_token or min(type_of(left).rank, type_of(right).rank) < 2:
        return None
    if not 0 < (depth := shape_of(left)[-1]) <= _MAX_STREAMS:
        return None
    terms = [
        builder.pointwise("mul.Tensor", builder.take(left, -1, [at]), builder.take(right, -2, [at]))
        for at in range(depth)
    ]
    return [reduce(builder.add, terms)]


def _addmm(op: ir.Operation) -> Replacement:
    bias, left, right, beta, alpha = op.operands
    is_plain = literal(beta) == literal(alpha) == 1 and shape_of(bias) == shape_of(op.result)[1:]
    return _as_linear(op, left, right, bias) if is_plain else None


def _baddbmm(op: ir.Operation) -> Replacement:
    builder, result = Builder(op), type_of(op.result)
    added, left, right, beta, alpha = op.operands
    product = builder.aten("mul.Scalar", result, builder.aten("bmm", result, left, right), alpha)
    if literal(beta) is UNKNOWN:
        return None
    return [builder.aten("add.Tensor", result, product, added, beta) if literal(beta) else product]


def _added_bias(op: ir.Operation) -> Replacement:
    product, bias, alpha = op.operands
    linear = produced_by(product, "aten.linear")
    if linear is None or is_tensor(linear.operands[2]) or len(users(product)) > 1 or literal(alpha) != 1:
        return None
    if type_of(bias) != type_of(product).with_shape(shape_of(product)[-1:]) or not is_constant(bias):
        return None
    return [Builder(op).linear(linear.operands[0], linear.operands[1], bias)]


def _written_out_gelu(op: ir.Operation) -> Replacement:
    """x / 2 * (1 + tanh(...)) and its variants, recognised by their values."""
    sums = [each for operand in op.operands if (each := produced_by(operand, "aten.add.Scalar"))]
    if not any(produced_by(each.operands[0], "aten.tanh", "aten.erf") for each in sums):
        return None
    steps = list(ancestors([op.result], stop=lambda each: name_of(each) not in _SMOOTH))
    smooth = {each for each in steps if name_of(each) in _SMOOTH}
    operands = {operand for each in smooth for operand in each.operands if literal(operand) is UNKNOWN}
    sources = [operand for operand in operands if producer(operand) not in smooth]
    if len(sources) != 1 or sources[0].type != op.result.type or type_of(op.result).dtype != "f32":
        return None
    grid = torch.cat([torch.linspace(-12, 12, 481), torch.tensor([-1e3, 1e3])])
    found = evaluate(op.result, {sources[0]: grid})
    for approximation in ("tanh", "none"):
        if torch.allclose(found, torch.nn.functional.gelu(grid, approximate=approximation), 1e-6, 1e-6):
            return [Builder(op).aten("gelu", type_of(op.result), sources[0], approximation)]
    return None


def _logsumexp(op: ir.Operation) -> Replacement:
    """Decomposed, as IREE cannot lower it. One along the tokens is left for `raise-attention`."""
    builder, source, last = Builder(op), op.operands[0], type_of(op.operands[0]).rank - 1
    if literal(op.operands[1]) not in ([-1], [last]) or shape_of(source)[-1] == DYNAMIC:
        return None
    column = type_of(source).with_size(-1, 1)
    # Finite, so that a row of -inf gives -inf and no NaN.
    row_max = builder.pointwise(
        "clamp", builder.aten("amax", column, source, [-1], True), -_LARGEST, _LARGEST
    )
    powers = builder.pointwise("exp", builder.pointwise("sub.Tensor", source, row_max, 1))
    total = builder.aten("sum.dim_IntList", column, powers, [-1], True, None)
    return [builder.view(builder.add(builder.pointwise("log", total), row_max), shape_of(op.result))]


def _guarded_softmax(op: ir.Operation) -> Replacement:
    """What SDPA decomposes into: a softmax, but zeros in a row that is all hidden."""
    softmax = produced_by(op.operands[2], "aten._softmax", "aten.softmax.int")
    zeros = produced_by(op.operands[1], "aten.full_like", "aten.zeros_like")
    every = produced_by(op.operands[0], "aten.all.dim")
    hidden = every and produced_by(every.operands[0], "aten.eq.Scalar")
    if not (softmax and zeros and every and hidden) or (
        name_of(zeros) == "aten.full_like" and literal(zeros.operands[1]) != 0
    ):
        return None
    scores, axis = softmax.operands[:2]
    tests_rows = [*map(literal, every.operands[1:])] == [literal(axis), True]
    if not tests_rows or hidden.operands[0] != scores or literal(hidden.operands[1]) != -math.inf:
        return None
    return [Builder(op).aten("_safe_softmax", type_of(op.result), scores, axis, None)]


PATTERNS: dict[str, Pattern] = {
    **for_each("mul.Scalar div.Scalar", _times_one),
    **for_each("matmul mm", _matmul),
    "aten.logsumexp": _logsumexp,
    "aten.bmm": _mixing,
    **for_each("__and__.Tensor __or__.Tensor", _bitwise),
    "aten.add.Tensor": _added_bias,
    "aten.addmm": _addmm,
    "aten.baddbmm": _baddbmm,
    "aten.mul.Tensor": _written_out_gelu,
    "aten.where.self": _guarded_softmax,
}
