"""Turns a GPU rank's exchanges into collectives on IREE's default channel, which NCCL or RCCL runs.

%done, %sum = kvpass.sum_ranks(%tokens, %before, %part)
=>  %sum = flow.collective.all_reduce sum, (a buffer filled with %before), %part
    %done = its first element

IREE orders work only by data, and every rank must issue its collectives in one order: hence the filling.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import functions, ops_in, replace_op
from kvpass.ir.ranks import DONE, EXCHANGES, Exchange
from kvpass.ir.symbols import append_symbols, render
from kvpass.ir.tensors import type_of

_DTYPES = ("f32", "si32", "si64")


def _lower(op: ir.Operation, texts: dict[str, str]) -> None:
    exchange, builder = Exchange.read(op), Builder(op)
    crossing, after = exchange.received or type_of(exchange.sent), type_of(exchange.after)
    given = [exchange.after, *([] if exchange.sent is None else [exchange.sent])]
    operands = [*map(builder.to_builtin, given), *builder.dynamic_sizes(builder.to_builtin(exchange.counted))]
    values = {
        "kind": exchange.name.removeprefix("kvpass."),
        "peer": exchange.peer,
        "after": after.as_builtin(),
        "type": crossing.as_builtin(),
        "has_sent": exchange.sent is not None,
        "is_per_token": bool(crossing.dynamic_axes),
    }
    if (key := str([*map(str, values.values())])) not in texts:
        texts[key] = render(__package__, "collective.mlir.j2", number=len(texts), **values)
    callee = {"callee": ir.FlatSymbolRefAttr.get(f"exchange_{list(texts).index(key)}")}
    call = builder.create("func.call", [DONE.as_builtin(), crossing.as_builtin()], operands, callee)
    results = list(map(builder.from_builtin, call.results, [DONE, crossing]))
    replace_op(op, *results[: len(op.results)])


@dataclass(frozen=True)
class LowerCollectives:
    name: ClassVar[str] = "lower-collectives"

    def run(self, module: ir.Operation) -> None:
        ops = [op for function in functions(module) for op in ops_in(function, *EXCHANGES)]
        for op in ops:
            if wrong := {type_of(each).dtype for each in [*op.operands, *op.results]} - set(_DTYPES):
                raise RefusalError(op, f"{min(wrong)} cannot cross between GPU ranks; try another --split")
        texts: dict[str, str] = {}
        for op in ops:
            _lower(op, texts)
        if texts:
            append_symbols(module, "".join(texts.values()))
