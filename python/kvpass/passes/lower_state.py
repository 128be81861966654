"""Turns the recurrent ops into plain loops that IREE compiles for any target.

    kvpass.delta_rule(..., %indices, %slots)    =>    %state = util.global.load @state.1
                                                      %out, %new = flow.dispatch @scan_column(..., %state)
                                                      util.global.store %new, @state.1

Each workgroup takes one channel of a convolution, or one column of a scan's head.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.dispatch import Dispatch
from kvpass.ir.graph import functions, name_of, ops_in, replace_op, terminator
from kvpass.ir.loops.buffers import Buffers
from kvpass.ir.loops.recurrence import convolve_channel, lanes_of, scan_column
from kvpass.ir.pools import Pools
from kvpass.ir.recurrent import CAUSAL_CONV, read_recurrent, recurrent_ops
from kvpass.ir.symbols import append_symbols, render
from kvpass.ir.tensors import TensorType


class _Lowering:
    def __init__(self, module: ir.Operation) -> None:
        self._module = module
        self._executables: dict[str, str] = {}

    def call(
        self,
        op: ir.Operation,
        inputs: Mapping[str, ir.Value | None],
        constants: Mapping[str, float],
        outputs: Mapping[str, TensorType],
        changed: Sequence[str],
        sizes: Mapping[str, ir.Value],
    ) -> list[ir.Value]:
        dispatch = Dispatch(Builder(op), inputs, outputs, changed, sizes)
        body = convolve_channel if name_of(op) == CAUSAL_CONV else scan_column
        if (key := repr((dispatch.bindings, constants))) not in self._executables:
            name = self._executables[key] = f"{body.__name__}_{len(self._executables)}"
            values = {"name": name, "bindings": dispatch.bindings, "lanes": lanes_of(constants)}
            append_symbols(self._module, render(__package__, "lanes.mlir.j2", **values))
            (function,) = functions(ops_in(ops_in(self._module)[-1], "builtin.module")[0])
            with ir.InsertionPoint(terminator(function)):
                buffers = Buffers(function, dispatch.bindings, constants)
                body(buffers, buffers.x)
        return dispatch.build(self._executables[key], self._executables[key], [dispatch.tokens])


@dataclass(frozen=True)
class LowerState:
    name: ClassVar[str] = "lower-state"

    def run(self, module: ir.Operation) -> None:
        if not (ops := recurrent_ops(module)):
            return
        for op in ops:
            if read_recurrent(op).slots is None:
                raise RefusalError(op, f"{name_of(op)} needs a state to run in; run inject-state first")
        pools, lowering = Pools(module), _Lowering(module)
        for op in ops:
            call = partial(lowering.call, op)
            replace_op(op, pools.dispatch_on_state(Builder(op), read_recurrent(op), call))
        pools.finish()
