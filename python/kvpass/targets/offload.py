"""The pass that hands a module's heavy ops to the kernels. What no kernel takes is left for IREE."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, attention_ops
from kvpass.ir.builder import to_attribute
from kvpass.ir.devices import LOOKUP
from kvpass.ir.diagnostics import RefusalError, describe
from kvpass.ir.experts import PROJECTIONS
from kvpass.ir.graph import erase_if_dead, functions, name_of, ops_in
from kvpass.ir.tensors import carries_tokens, type_of
from kvpass.targets.choice import find_hardware
from kvpass.targets.cpu import executable as cpu_executable
from kvpass.targets.gpu import executable as gpu_executable
from kvpass.targets.gpu.architectures import Gpu
from kvpass.targets.kernels.abi import MAX_HEAD_WIDTH
from kvpass.targets.kernels.dispatch import EXECUTABLE, KernelCalls
from kvpass.targets.kernels.offload_attention import offload_attention
from kvpass.targets.kernels.offload_experts import offload_experts
from kvpass.targets.kernels.offload_linear import offload_embedding, offload_linear
from kvpass.targets.kernels.packing import WeightPacker

log = logging.getLogger(__name__)

STEP_WEIGHT_BYTES = "kvpass.step_weight_bytes"

_HEAVY_OPS = (ATTENTION, *PROJECTIONS, "aten.matmul", "aten.mm", "aten.bmm")


def _check_what_is_left(module: ir.Operation) -> None:
    """Generated code for these would wait for the host, or be silently wrong on some Vulkan devices."""
    for op in (op for function in functions(module) for op in ops_in(function)):
        if name_of(op) == ATTENTION:
            raise RefusalError(
                op, f"on a GPU, attention needs a cache and heads of at most {MAX_HEAD_WIDTH} columns"
            )
        if any(carries_tokens(each) and type_of(each).dtype in ("f16", "bf16") for each in op.results):
            raise RefusalError(op, "the model computes in 16 bits, which only the CPU target does")


@dataclass(frozen=True)
class OffloadToKernels:
    name: ClassVar[str] = "offload-to-kernels"
    target: str = "cpu"
    arch: str | None = None

    def packer(self) -> WeightPacker:
        return WeightPacker()

    def run(self, module: ir.Operation) -> None:
        hardware = find_hardware(self.target, self.arch)
        calls = KernelCalls(not isinstance(hardware, Gpu), self.packer())
        blocks = sum(offload_attention(op, calls) for op in attention_ops(module))
        projections = 0
        for function in functions(module):
            # Backwards, so that a projection is met at the last op that fuses with it.
            for op in reversed(ops_in(function)):
                if erase_if_dead(op) or not op.results:
                    continue
                if name_of(op) in ("aten.embedding", LOOKUP):
                    offload_embedding(op, calls)
                else:
                    projections += offload_linear(op, calls) or offload_experts(op, calls)
        module.attributes[STEP_WEIGHT_BYTES] = to_attribute(calls.weight_bytes)
        if isinstance(hardware, Gpu):
            _check_what_is_left(module)
        if entries := list(calls.entries.values()):
            if isinstance(hardware, Gpu):
                gpu_executable.define_kernels(module, EXECUTABLE, entries, hardware)
            else:
                cpu_executable.define_kernels(module, EXECUTABLE, entries, hardware)
        log.info(
            "%s: %d attention blocks and %d projections use %s kernels",
            self.name,
            blocks,
            projections,
            self.target if isinstance(hardware, Gpu) else hardware.name,
        )
        heavy = [op for function in functions(module) for op in ops_in(function, *_HEAVY_OPS)]
        for what, count in sorted(
            Counter(f"{name_of(op)} at {describe(op.location)}" for op in heavy).items()
        ):
            log.info("%s: no kernel takes %s (%d in all)", self.name, what, count)


@dataclass(frozen=True)
class OffloadWithWeights(OffloadToKernels):
    """As an export runs it, with the checkpoint at hand."""

    weights: WeightPacker = field(default_factory=WeightPacker)

    def packer(self) -> WeightPacker:
        return self.weights


def step_weight_bytes(module: ir.Operation) -> int:
    return int(module.attributes[STEP_WEIGHT_BYTES].value) if STEP_WEIGHT_BYTES in module.attributes else 0
