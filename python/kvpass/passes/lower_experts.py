"""Turns projections by experts into linalg that reads the chosen experts' weights and no others.

kvpass.expert_linear(%rows, %w, %bias, %experts)    =>    call @expert_linear(%rows, %experts, %w, %bias)
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.experts import EXPERT_LINEAR
from kvpass.ir.graph import functions, ops_in, produced_by, replace_op
from kvpass.ir.symbols import append_symbols, render
from kvpass.ir.tensors import TensorType, is_tensor, shape_of, type_of


def _as_stored(value: ir.Value) -> ir.Value:
    """The weight before any conversion to f32, which would read every expert."""
    widening = produced_by(value, "aten.to.dtype")
    return (
        widening.operands[0] if widening and type_of(widening.operands[0]).dtype in ("f16", "bf16") else value
    )


def _function_text(name: str, operands: dict[str, ir.Value], result: ir.Type) -> str:
    types = {operand: type_of(value).as_builtin() for operand, value in operands.items()}
    stored = {
        operand: {"type": tensor, "to_f32": "bitcast" if str(tensor.element_type) == "f32" else "extf"}
        for operand, tensor in types.items()
    }
    return render(
        __package__,
        "expert_linear.mlir.j2",
        name=name,
        types=types,
        weight=stored["weight"],
        bias=stored.get("bias"),
        result=result,
        # All of a token's choices may share one row.
        row_of_choice="0" if shape_of(operands["rows"])[1] == 1 else "c",
    )


@dataclass(frozen=True)
class LowerExperts:
    name: ClassVar[str] = "lower-experts"

    def run(self, module: ir.Operation) -> None:
        callees: dict[tuple[TensorType, ...], str] = {}
        for op in (op for function in functions(module) for op in ops_in(function, EXPERT_LINEAR)):
            builder, result, (rows, weight, bias, experts) = Builder(op), type_of(op.result), op.operands
            operands = {"rows": rows, "experts": experts, "weight": _as_stored(weight)}
            operands |= {"bias": _as_stored(bias)} if is_tensor(bias) else {}
            if (key := tuple(map(type_of, operands.values()))) not in callees:
                callees[key] = f"expert_linear_{len(callees)}"
                append_symbols(module, _function_text(callees[key], operands, result.as_builtin()))
            callee = {"callee": ir.FlatSymbolRefAttr.get(callees[key])}
            arguments = list(map(builder.to_builtin, operands.values()))
            call = builder.create("func.call", [result.as_builtin()], arguments, callee)
            replace_op(op, builder.from_builtin(call.result, result))
