"""Calls the kernels from a module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.dispatch import Binding, Dispatch
from kvpass.ir.tensors import TensorType
from kvpass.targets.kernels.abi import EXPERT_LINEAR, LINEAR, PACK_INPUTS, Kernel
from kvpass.targets.kernels.packing import WeightPacker

EXECUTABLE = "kernels"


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
        """Returns the outputs, then the inputs `changed` in place."""
        dispatch = Dispatch(builder, inputs, outputs, changed, sizes or {})
        workload, entry = [dispatch.tokens], self._entry(kernel, dispatch.bindings, constants)
        if self.target.counts_workers:
            symbol = {"global": ir.FlatSymbolRefAttr.get("workers")}
            workload.insert(0, builder.create("util.global.load", [ir.IndexType.get()], [], symbol).result)
        if kernel in (LINEAR, EXPERT_LINEAR):
            chosen = constants.get("choices", 1) / constants.get("matrices", 1)
            self.weight_bytes += round(entry.bindings["weight"].size * chosen)
        return dispatch.build(EXECUTABLE, entry.name, workload)

    def project(
        self,
        builder: Builder,
        kernel: Kernel,
        inputs: Mapping[str, ir.Value | None],
        constants: Mapping[str, float],
        out: TensorType,
    ) -> ir.Value:
        """A projection, after any kernel that packs its rows."""
        if packed_input_bytes := self.target.packed_input_bytes(constants):
            read = ["input", "norm_weights", "experts", *["weight"] * bool(constants["has_order"])]
            tokens = out.shape[: -2 if kernel == EXPERT_LINEAR else -1]
            packed_inputs = TensorType((*tokens, packed_input_bytes), "si8")
            (rows,) = self.call(
                builder,
                PACK_INPUTS,
                {name: inputs.get(name) for name in read},
                constants,
                {"packed_inputs": packed_inputs},
            )
            inputs = {**inputs, "packed_inputs": rows}
        return self.call(builder, kernel, inputs, constants, {"out": out})[0]

    def _entry(
        self, kernel: Kernel, bindings: Mapping[str, Binding], constants: Mapping[str, float]
    ) -> Entry:
        shape = f"_{constants['depth']}x{constants['width']}" if "width" in constants else ""  # for profiles
        entry = Entry(f"{kernel.name}_{len(self.entries)}{shape}", kernel.name, bindings, constants)
        return self.entries.setdefault(repr((kernel.name, bindings, constants)), entry)
