"""Turns `kvpass.expert_linear` into linalg that reads the chosen experts' weights and no others."""

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.experts import EXPERT_LINEAR
from kvpass.ir.graph import functions, ops_in, produced_by, replace_op
from kvpass.ir.symbols import append_symbols, render
from kvpass.ir.tensors import is_tensor, shape_of, type_of


def _as_stored(value: ir.Value) -> ir.Value:
    """Widening first would read every expert."""
    widening = produced_by(value, "aten.to.dtype")
    return (
        widening.operands[0] if widening and type_of(widening.operands[0]).dtype in ("f16", "bf16") else value
    )


def lower_experts(module: ir.Operation) -> None:
    callees: dict[str, str] = {}
    for op in (op for function in functions(module) for op in ops_in(function, EXPERT_LINEAR)):
        builder, (rows, weight, bias, experts) = Builder(op), op.operands
        given = {"rows": rows, "experts": experts, "weight": _as_stored(weight)}
        given |= {"bias": _as_stored(bias)} if is_tensor(bias) else {}
        result = type_of(op.result)
        options = {
            "types": {name: type_of(value).as_builtin() for name, value in given.items()},
            "result": result.as_builtin(),
            "shares_rows": shape_of(rows)[1] == 1,
        }
        key = str([*map(str, options["types"].values())])
        if key not in callees:
            callees[key] = f"expert_linear_{len(callees)}"
            append_symbols(module, render(__package__, "expert_linear.mlir.j2", name=callees[key], **options))
        callee = {"callee": ir.FlatSymbolRefAttr.get(callees[key])}
        call = builder.create(
            "func.call", [result.as_builtin()], [*map(builder.to_builtin, given.values())], callee
        )
        replace_op(op, builder.from_builtin(call.result, result))
