"""Turns a GPU rank's exchanges into collectives on IREE's default channel, which NCCL or RCCL runs.

%done, %sum = kvpass.sum_ranks(%tokens, %before, %part)
=>  %sum = flow.collective.all_reduce sum, (a buffer filled with %before), %part
    %done = its first element

Every rank must issue its collectives in one order, and IREE orders work only by data. So each collective's
result buffer is first filled with a value from the one before.
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import functions, ops_in, replace_op
from kvpass.ir.ranks import DONE, EXCHANGES, FINISH, RECEIVE_FROM, SEND_TO, SUM_RANKS, Exchange
from kvpass.ir.symbols import append_symbols, render
from kvpass.ir.tensors import TensorType, type_of

_DTYPES = ("f32", "si32", "si64")
_NO_RANK = -1


def _describe(tensor: TensorType) -> dict[str, str]:
    return {
        "type": str(tensor.as_builtin()),
        "element": tensor.dtype.removeprefix("s"),
        "zero": "0.0" if tensor.dtype == "f32" else "0",
        "to_i32": "trunci" if tensor.dtype == "si64" else "bitcast",
        "from_i32": "extsi" if tensor.dtype == "si64" else "bitcast",
        # The offsets and sizes of a slice of its first element.
        "zeros": ", ".join(["0"] * tensor.rank),
        "ones": ", ".join(["1"] * tensor.rank),
    }


def _template_values(exchange: Exchange, crossing: TensorType) -> dict[str, object]:
    is_collective, has_sent = exchange.name != FINISH, exchange.sent is not None
    return {
        "after": _describe(type_of(exchange.after)),
        "data": _describe(crossing),
        "dtype": crossing.dtype,
        "loops": ", ".join(f"d{axis}" for axis in range(crossing.rank)),
        "iterators": ", ".join(['"parallel"'] * crossing.rank),
        "is_per_token": bool(crossing.dynamic_axes),
        "has_sent": has_sent,
        "passes_on": has_sent and not is_collective,
        "is_collective": is_collective,
        "is_sum": exchange.name == SUM_RANKS,
        "destination": exchange.peer if exchange.name == SEND_TO else _NO_RANK,
        "source": exchange.peer if exchange.name == RECEIVE_FROM else _NO_RANK,
        "result": "%result" if is_collective else "%target",
    }


def _lower(op: ir.Operation, texts: dict[str, str]) -> None:
    exchange, builder = Exchange.read(op), Builder(op)
    crossing = exchange.received or type_of(exchange.sent)
    given = [exchange.after, *([] if exchange.sent is None else [exchange.sent])]
    operands = [
        *map(builder.to_builtin, given),
        *builder.dynamic_sizes(builder.to_builtin(exchange.sized_like)),
    ]
    values = _template_values(exchange, crossing)
    if (key := str(values)) not in texts:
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
