"""Turns a rank's exchanges into dispatches that call MPI, through the plugin of lib/exchange.c.

%done, %sum = kvpass.sum_ranks(%tokens, %before, %part)
=>  %done, %sum = flow.dispatch @exchanges::@sum_ranks_0(%tokens, %before, %part)
"""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.dispatch import Dispatch
from kvpass.ir.graph import functions, ops_in, replace_op
from kvpass.ir.ranks import DONE, EXCHANGES, FINISH, RECEIVE_FROM, SEND_TO, SUM_RANKS, Exchange
from kvpass.ir.symbols import append_symbols, render
from kvpass.ir.tensors import type_of

_EXECUTABLE = "exchanges"
_KINDS = {SEND_TO: 0, RECEIVE_FROM: 1, SUM_RANKS: 2}  # the plugin's `enum kind`
_FIELDS = ("kind", "peer", "bytes", "sent", "received")  # of its `struct exchange`


@dataclass(frozen=True)
class _Entry:
    kind: int | None  # None for `kvpass.finish`, which only waits for the exchanges before it
    peer: int
    size: int  # in bytes
    is_per_token: bool
    bindings: tuple[str, ...]

    @property
    def calls_mpi(self) -> bool:
        return self.kind is not None

    @property
    def buffers(self) -> dict[str, bool]:
        """The struct's pointers, and whether each is bound. The others are null."""
        return {name: name in self.bindings for name in ("sent", "received")}


def _lower(op: ir.Operation, names: dict[_Entry, str]) -> None:
    exchange, builder = Exchange.read(op), Builder(op)
    crossing = exchange.received or type_of(exchange.sent)
    is_passed_on = exchange.name == FINISH and exchange.sent is not None
    outputs = {"done": DONE} | ({"received": crossing} if exchange.received and not is_passed_on else {})
    after = builder.to_builtin(exchange.after)
    dispatch = Dispatch(
        builder,
        {"sized_like": exchange.sized_like, "after": after, "sent": exchange.sent},
        outputs,
        ["sent"] * is_passed_on,
        dict(zip(["after"], builder.dynamic_sizes(after), strict=False)),
    )
    entry = _Entry(
        _KINDS.get(exchange.name),
        exchange.peer or 0,
        abs(crossing.byte_size),  # a dynamic size counts as -1
        bool(crossing.dynamic_axes),
        tuple(dispatch.bindings),
    )
    name = names.setdefault(entry, f"{exchange.name.removeprefix('kvpass.')}_{len(names)}")
    results = dispatch.build(_EXECUTABLE, name, [])
    if is_passed_on:
        results[-1] = builder.from_builtin(results[-1], crossing)
    replace_op(op, *results)


@dataclass(frozen=True)
class LowerExchanges:
    name: ClassVar[str] = "lower-exchanges"

    def run(self, module: ir.Operation) -> None:
        names: dict[_Entry, str] = {}
        for function in functions(module):
            for op in ops_in(function, *EXCHANGES):
                _lower(op, names)
        if names:
            text = render(__package__, "exchanges.mlir.j2", name=_EXECUTABLE, entries=names, fields=_FIELDS)
            append_symbols(module, text)
