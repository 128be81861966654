"""`kvpass.expert_linear`: projects each of a token's rows by the matrix of the expert chosen for it.

input    [tokens, choices or 1, depth]       bias       [experts, width], or none
weight   [experts, width, depth]             experts    [tokens, choices], integers
result   [tokens, choices, width]
"""

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import ancestors, name_of
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DYNAMIC, TensorType, shape_of

EXPERT_LINEAR = "kvpass.expert_linear"
PROJECTIONS = ("aten.linear", EXPERT_LINEAR)


def project_like(
    builder: Builder, op: ir.Operation, source: ir.Value, weight: ir.Value, bias: ir.Value | None
) -> ir.Value:
    """A projection of `op`'s kind, and with its experts. Both kinds' weights end in [width, depth]."""
    if name_of(op) != EXPERT_LINEAR:
        return builder.linear(source, weight, bias)
    experts = op.operands[3]
    result = TensorType((*shape_of(experts), shape_of(weight)[1]))
    return builder.custom(EXPERT_LINEAR, [result], [source, weight, builder.value(bias), experts]).result


def is_head_projection(op: ir.Operation) -> bool:
    """[1, heads, tokens, depth] times a weight of [heads, depth, width]."""
    if name_of(op) != "aten.matmul":
        return False
    heads, weight = map(shape_of, op.operands)
    is_shaped = len(weight) == 3 and heads == (1, weight[0], DYNAMIC, weight[1])
    return is_shaped and is_constant(op.operands[1])


def is_projected(value: ir.Value) -> bool:
    """Whether it depends on a projection, as heads do and RoPE's tables do not."""

    def is_projection(op: ir.Operation) -> bool:
        return name_of(op) in (*PROJECTIONS, "flow.dispatch")

    earlier = ancestors([value], stop=lambda op: is_projection(op) or name_of(op) == "aten.size.int")
    return any(map(is_projection, earlier))
