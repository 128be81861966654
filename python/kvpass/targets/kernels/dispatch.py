"""Calls the kernels from a module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.devices import affinity
from kvpass.ir.tensors import TensorType, is_tensor
from kvpass.targets.kernels.abi import EXPERT_LINEAR, LINEAR, STAGE, Kernel, staged_row_bytes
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

    def __init__(self, packer: WeightPacker) -> None:
        self.target, self.packer = packer.target, packer
        self.entries: dict[str, Entry] = {}
        self.weight_bytes = 0  # that the projections read for one token

    def call(
        self,
        builder: Builder,
        kernel: Kernel,
        inputs: Mapping[str, ir.Value | None],
        constants: Mapping[str, float],
        outputs: Mapping[str, TensorType],
        changed: Sequence[str] = (),
        sizes: Mapping[str, ir.Value] | None = None,
    ) -> list[ir.Value]:
        """Gives the outputs, then the inputs `changed` in place. The first input has a row per token.

        A dynamic size is the token count, unless `sizes` has it under the input's name.
        """
        bound = {name: value for name, value in inputs.items() if value is not None}
        bound = {
            name: builder.to_builtin(value) if is_tensor(value) else value for name, value in bound.items()
        }
        made = {name: output.as_builtin() for name, output in outputs.items()}
        results = list(self._dispatch(builder, kernel, bound, constants, made, changed, sizes or {}).results)
        return [*map(builder.from_builtin, results, outputs.values()), *results[len(outputs) :]]

    def project(
        self,
        builder: Builder,
        kernel: Kernel,
        inputs: Mapping[str, ir.Value | None],
        constants: Mapping[str, float],
        out: TensorType,
    ) -> ir.Value:
        """A projection, after any kernel that stages its rows."""
        if self.target.stages_rows:
            read = ["input", "norm_weights", "experts", *["weight"] * bool(constants["has_order"])]
            tokens = out.shape[: -2 if kernel == EXPERT_LINEAR else -1]
            staged = TensorType(
                (*tokens, int(constants.get("choices", 1)) * staged_row_bytes(constants)), "si8"
            )
            (rows,) = self.call(
                builder, STAGE, {name: inputs.get(name) for name in read}, constants, {"staged": staged}
            )
            inputs = {**inputs, "staged": rows}
        return self.call(builder, kernel, inputs, constants, {"out": out})[0]

    def _dispatch(
        self,
        builder: Builder,
        kernel: Kernel,
        bound: Mapping[str, ir.Value],
        constants: Mapping[str, float],
        made: Mapping[str, ir.Type],
        changed: Sequence[str],
        sizes: Mapping[str, ir.Value],
    ) -> ir.Operation:
        arguments, types = list(bound.values()), [*made.values(), *(bound[name].type for name in changed)]
        tied = [-1] * len(made) + [list(bound).index(name) for name in changed]
        (tokens,) = builder.dynamic_sizes(arguments[0]) or [builder.index(prod(arguments[0].type.shape[:-1]))]
        index = ir.IndexType.get()
        workload = [tokens]
        if self.target.counts_workers:
            symbol = {"global": ir.FlatSymbolRefAttr.get("workers")}
            workload.insert(0, builder.create("util.global.load", [index], [], symbol).result)
        argument_sizes = [
            sizes.get(name, tokens) for name, each in bound.items() if not each.type.has_static_shape
        ]
        results = zip([*made, *changed], types, strict=True)
        result_sizes = [sizes.get(name, tokens) for name, each in results if not each.has_static_shape]
        groups = [workload, [*arguments, tokens], argument_sizes, result_sizes]
        tensors = zip([*bound, *made], [*(each.type for each in arguments), *types], strict=False)
        entry = self._entry(kernel, {name: Binding.of(each) for name, each in tensors}, constants)
        if kernel in (LINEAR, EXPERT_LINEAR):
            chosen = constants.get("choices", 1) / constants.get("matrices", 1)
            self.weight_bytes += round(entry.bindings["weight"].size * chosen)
        attributes = {
            "entry_points": [ir.SymbolRefAttr.get([EXECUTABLE, entry.name])],
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(group) for group in groups]),
            "tied_operands": [ir.IntegerAttr.get(index, each) for each in tied],
            "stream.affinity": affinity(builder.device),
        }
        return builder.create(
            "flow.dispatch", types, [each for group in groups for each in group], attributes
        )

    def _entry(
        self, kernel: Kernel, bindings: Mapping[str, Binding], constants: Mapping[str, float]
    ) -> Entry:
        shape = f"_{constants['depth']}x{constants['width']}" if "width" in constants else ""  # for profiles
        entry = Entry(f"{kernel.name}_{len(self.entries)}{shape}", kernel.name, bindings, constants)
        return self.entries.setdefault(repr((kernel.name, bindings, constants)), entry)
