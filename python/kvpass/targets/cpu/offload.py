"""The pass that hands a module's heavy ops to the C kernels. What no kernel takes is left for IREE."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, attention_ops
from kvpass.ir.devices import LOOKUP
from kvpass.ir.diagnostics import describe
from kvpass.ir.experts import PROJECTIONS
from kvpass.ir.graph import erase_if_dead, functions, name_of, ops_in
from kvpass.targets.cpu.architectures import find_architecture
from kvpass.targets.cpu.dispatch import KernelCalls
from kvpass.targets.cpu.offload_attention import offload_attention
from kvpass.targets.cpu.offload_experts import offload_experts
from kvpass.targets.cpu.offload_linear import offload_embedding, offload_linear

log = logging.getLogger(__name__)

_HEAVY_OPS = (ATTENTION, *PROJECTIONS, "aten.matmul", "aten.mm", "aten.bmm")


@dataclass(frozen=True)
class OffloadToKernels:
    name: ClassVar[str] = "offload-to-kernels"
    arch: str = "portable"

    def run(self, module: ir.Operation) -> None:
        calls = KernelCalls()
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
        calls.define(module, find_architecture(self.arch))
        log.info(
            "%s: %d attention blocks and %d projections use %s kernels",
            self.name,
            blocks,
            projections,
            self.arch,
        )
        heavy = [op for function in functions(module) for op in ops_in(function, *_HEAVY_OPS)]
        for what, count in sorted(
            Counter(f"{name_of(op)} at {describe(op.location)}" for op in heavy).items()
        ):
            log.info("%s: no kernel takes %s (%d in all)", self.name, what, count)
