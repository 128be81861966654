"""Calls the kernels from a module."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.devices import affinity
from kvpass.ir.tensors import TensorType, is_tensor
from kvpass.targets.kernels.abi import EXPERT_LINEAR, LINEAR, Kernel
from kvpass.targets.kernels.packing import WeightPacker

EXECUTABLE = "kernels"


@dataclass(frozen=True)
class Binding:
    size: int  # in bytes
    per: int | None = None  # which of the call's sizes that is multiplied by; the first is the token count

    @staticmethod
    def of(tensor: ir.Type) -> "Binding":
        size = prod(max(extent, 1) for extent in tensor.shape) * tensor.element_type.width // 8
        return Binding(size, None if tensor.has_static_shape else 0)


@dataclass(frozen=True)
class Entry:
    """One distinct call of a kernel, whose constants are built in."""

    name: str
    kernel: str
    bindings: Mapping[str, Binding]
    constants: Mapping[str, float]
    sizes: int = 1


class KernelCalls:
    """Builds dispatches, and lists the entries of the one executable that they all refer to."""

    def __init__(self, workload: str | None, packer: WeightPacker) -> None:
        """`workload` names the global that workgroups are counted from; None is the token count."""
        self._workload, self.packer = workload, packer
        self.entries: dict[str, Entry] = {}
        self.weight_bytes = 0  # that the projections read for one token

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
        workload = tokens
        if self._workload:
            symbol = {"global": ir.FlatSymbolRefAttr.get(self._workload)}
            workload = builder.create("util.global.load", [index], [], symbol).result
        argument_sizes = [tokens for argument in arguments if not argument.type.has_static_shape]
        result_sizes = [tokens for result in types if not result.has_static_shape]
        groups = [[workload], [*arguments, tokens], argument_sizes, result_sizes]
        tensors = zip([*bound, *output_names], [*(each.type for each in arguments), *types], strict=False)
        entry = self._entry(kernel, {name: Binding.of(each) for name, each in tensors}, constants)
        if kernel in (LINEAR, EXPERT_LINEAR):
            chosen = constants.get("choices", 1) / constants.get("matrices", 1)
            self.weight_bytes += round(entry.bindings["weight"].size * chosen)
        attributes = {
            "entry_points": [ir.SymbolRefAttr.get([EXECUTABLE, entry.name])],
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(group) for group in groups]),
            "tied_operands": [ir.IntegerAttr.get(index, tied)] * len(types),
            "stream.affinity": affinity(builder.device),
        }
        return builder.create(
            "flow.dispatch", types, [each for group in groups for each in group], attributes
        )

    def _entry(
        self, kernel: Kernel, bindings: Mapping[str, Binding], constants: Mapping[str, float]
    ) -> Entry:
        shape = f"_{constants['depth']}x{constants['width']}" if "width" in constants else ""  # for profiles
        entry = Entry(
            f"{kernel.short_name}_{len(self.entries)}{shape}", kernel.short_name, bindings, constants
        )
        return self.entries.setdefault(repr((kernel.name, bindings, constants)), entry)
