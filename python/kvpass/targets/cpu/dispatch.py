"""Calls the C kernels from a module."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.devices import affinity
from kvpass.ir.symbols import append_symbols, render
from kvpass.ir.tensors import TensorType, is_tensor
from kvpass.targets.cpu.architectures import Architecture
from kvpass.targets.cpu.kernel_abi import ROUNDS, Kernel


@dataclass(frozen=True)
class _Entry:
    name: str
    kernel: Kernel
    bindings: list[str]
    constants: Mapping[str, float]


class KernelCalls:
    """Builds dispatches, and then the one executable that they all refer to."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def call(
        self,
        builder: Builder,
        kernel: Kernel,
        inputs: Mapping[str, ir.Value | None],
        constants: Mapping[str, float],
        outputs: Mapping[str, TensorType],
    ) -> list[ir.Value]:
        """The first input has a row per token, and so has each output."""
        types = [output.as_builtin() for output in outputs.values()]
        results = self._dispatch(builder, kernel, inputs, constants, list(outputs), types, tied=-1).results
        return list(map(builder.from_builtin, results, outputs.values()))

    def update(
        self,
        builder: Builder,
        kernel: Kernel,
        inputs: Mapping[str, ir.Value | None],
        constants: Mapping[str, float],
        updated: str,
    ) -> ir.Value:
        """Calls a kernel that changes one of its inputs in place."""
        bound = {name: value for name, value in inputs.items() if value is not None}
        tied = list(bound).index(updated)
        return self._dispatch(builder, kernel, bound, constants, [], [bound[updated].type], tied).result

    def _dispatch(
        self,
        builder: Builder,
        kernel: Kernel,
        inputs: Mapping[str, ir.Value | None],
        constants: Mapping[str, float],
        output_names: list[str],
        types: list[ir.Type],
        tied: int,
    ) -> ir.Operation:
        bound = {name: value for name, value in inputs.items() if value is not None}
        arguments = [builder.to_builtin(value) if is_tensor(value) else value for value in bound.values()]
        (tokens,) = builder.dynamic_sizes(arguments[0]) or [builder.index(prod(arguments[0].type.shape[:-1]))]
        index = ir.IndexType.get()
        workers = builder.create(
            "util.global.load", [index], [], {"global": ir.FlatSymbolRefAttr.get("workers")}
        )
        argument_sizes = [tokens for argument in arguments if not argument.type.has_static_shape]
        result_sizes = [tokens for result in types if not result.has_static_shape]
        groups = [[workers.result], [*arguments, tokens], argument_sizes, result_sizes]
        entry = self._entry(kernel, [*bound, *output_names], constants)
        attributes = {
            "entry_points": [ir.SymbolRefAttr.get(["kernels", entry.name])],
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(group) for group in groups]),
            "tied_operands": [ir.IntegerAttr.get(index, tied)] * len(types),
            "stream.affinity": affinity(builder.device),
        }
        return builder.create(
            "flow.dispatch", types, [each for group in groups for each in group], attributes
        )

    def _entry(self, kernel: Kernel, bindings: list[str], constants: Mapping[str, float]) -> _Entry:
        key = repr((kernel.name, bindings, constants))
        name = f"{kernel.name.removeprefix('kvpass_')}_{len(self._entries)}"
        return self._entries.setdefault(key, _Entry(name, kernel, bindings, constants))

    def define(self, module: ir.Operation, architecture: Architecture) -> None:
        values = {
            "entries": list(self._entries.values()),
            "executable_format": architecture.executable_format,
            "rounds": ROUNDS,
            "object": architecture.object_name,
        }
        if self._entries:
            append_symbols(module, render(__package__, "kernels.mlir.j2", **values))
