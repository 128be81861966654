"""A mixture that runs every expert, and weighs all but the chosen ones by 0, runs only the chosen ones.

%g = sigmoid (scatter (full -inf), %ids, %scores)        %g' = gather %g, %ids
sum (bmm (repeat %x * %g^T), %w), 0                =>    sum (expert_linear %x * %g', %w, %ids), 1
"""

from dataclasses import dataclass

from iree.compiler import ir

from kvpass.ir.axes import POINTWISE
from kvpass.ir.builder import Builder
from kvpass.ir.evaluate import evaluate
from kvpass.ir.experts import EXPERT_LINEAR
from kvpass.ir.graph import ancestors, literal, name_of, produced_by, producer, tensor_operands
from kvpass.ir.lazy_torch import torch
from kvpass.ir.parameters import is_constant
from kvpass.ir.tensors import DYNAMIC, TensorType, is_tensor, shape_of, type_of
from kvpass.passes.patterns import Pattern, Replacement

_KEEP_ZERO = (
    "aten.silu",
    "aten.gelu",
    "aten.relu",
    "aten.tanh",
    "aten.neg",
    "aten.square",
    "aten.mul.Scalar",
)


class _NoMatchError(Exception):
    pass


@dataclass(frozen=True)
class _Rows:
    value: ir.Value  # [tokens, choices or 1, width]
    is_zero_elsewhere: bool  # for the experts that were not chosen


def _chosen_by(gates: ir.Value) -> ir.Value | None:
    """The indices of a top-k, if gates of [tokens, experts] are 0 at all others."""
    scattered = gates
    while (op := produced_by(scattered, *POINTWISE)) and len(tensor_operands(op)) == 1:
        scattered = op.operands[0]
    scatter = produced_by(scattered, "aten.scatter.src", "aten.scatter.value")
    if scatter is None or literal(scatter.operands[1]) not in (1, -1):
        return None
    filled = produced_by(scatter.operands[0], "aten.full_like", "aten.zeros_like")
    top = producer(scatter.operands[2])
    if not filled or not top or name_of(top) != "aten.topk" or literal(top.operands[2]) not in (1, -1):
        return None
    fill = literal(filled.operands[1]) if name_of(filled) == "aten.full_like" else 0
    is_zero = isinstance(fill, int | float) and evaluate(gates, {scattered: torch.tensor(float(fill))}) == 0
    return scatter.operands[2] if is_zero else None


class _Sparsifier:
    """Follows values of [experts, tokens, width], or with the first two axes as one, up to the gates."""

    def __init__(self, builder: Builder, experts: int, gates: ir.Value, chosen: ir.Value) -> None:
        self.builder, self.experts, self.gates, self.chosen = builder, experts, gates, chosen
        self._done: dict[ir.Value, _Rows] = {}

    def rows(self, value: ir.Value) -> _Rows:
        if value not in self._done:
            op = producer(value)
            if op is None or shape_of(value)[:-1] not in ((self.experts, DYNAMIC), (DYNAMIC,)):
                raise _NoMatchError
            self._done[value] = self._rows(op, name_of(op), shape_of(value)[-1])
        return self._done[value]

    def _rows(self, op: ir.Operation, name: str, width: int) -> _Rows:
        builder, choices = self.builder, shape_of(self.chosen)[1]
        if name == "aten.repeat" and literal(op.operands[1]) == [
            self.experts,
            *[1] * (type_of(op.result).rank - 1),
        ]:
            return _Rows(builder.view(op.operands[0], (DYNAMIC, 1, width)), False)
        if name == "aten.view" and width == 1 and _transposed(op.operands[0]) == self.gates:
            own = builder.aten("gather", TensorType((DYNAMIC, choices)), self.gates, 1, self.chosen, False)
            return _Rows(builder.view(own, (DYNAMIC, choices, 1)), True)
        if name == "aten.view" and shape_of(op.operands[0])[-1] == width:
            return self.rows(op.operands[0])
        if (
            name in ("aten.bmm", "aten.matmul")
            and type_of(op.operands[1]).rank == 3
            and is_constant(op.operands[1])
        ):
            rows, weight = self.rows(op.operands[0]), builder.permute(op.operands[1], [0, 2, 1])
            operands = [rows.value, weight, builder.value(None), self.chosen]
            result = builder.custom(EXPERT_LINEAR, [TensorType((DYNAMIC, choices, width))], operands).result
            return _Rows(result, rows.is_zero_elsewhere)
        if name == "aten.slice.Tensor" and literal(op.operands[1]) in (-1, type_of(op.result).rank - 1):
            rows = self.rows(op.operands[0])
            result = type_of(rows.value).with_size(2, width)
            cut = builder.aten("slice.Tensor", result, rows.value, 2, *list(op.operands)[2:])
            return _Rows(cut, rows.is_zero_elsewhere)
        if name == "aten.mul.Tensor" or name in _KEEP_ZERO:
            found = {each: self.rows(each) for each in tensor_operands(op)}
            tensors = [found[each].value if is_tensor(each) else each for each in op.operands]
            shape = (DYNAMIC, max(shape_of(each.value)[1] for each in found.values()), width)
            result = builder.aten(name.removeprefix("aten."), TensorType(shape), *tensors)
            return _Rows(result, any(each.is_zero_elsewhere for each in found.values()))
        raise _NoMatchError


def _transposed(value: ir.Value) -> ir.Value | None:
    op = produced_by(value, "aten.permute")
    return op.operands[0] if op and literal(op.operands[1]) == [1, 0] else None


def _sum_over_experts(op: ir.Operation) -> Replacement:
    terms = op.operands[0]
    is_shaped = (
        type_of(terms).rank == 3 and type_of(terms).dynamic_axes == [1] and type_of(terms).dtype == "f32"
    )
    if not is_shaped or [*map(literal, op.operands[1:])] != [[0], False, None]:
        return None
    experts = shape_of(terms)[0]
    for each in ancestors([terms], stop=lambda each: name_of(each) in ("aten.permute", "aten.repeat")):
        gates = _transposed(each.results[0])
        if gates is None or shape_of(gates) != (DYNAMIC, experts) or (chosen := _chosen_by(gates)) is None:
            continue
        try:
            rows = _Sparsifier(Builder(op), experts, gates, chosen).rows(terms)
        except _NoMatchError:
            return None  # the ops built so far are dead code
        if rows.is_zero_elsewhere:
            return [Builder(op).aten("sum.dim_IntList", type_of(op.result), rows.value, [1], False, None)]
    return None


PATTERNS: dict[str, Pattern] = {"aten.sum.dim_IntList": _sum_over_experts}
