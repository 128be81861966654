"""The pass that hands a module's heavy ops to the kernels. What no kernel takes is left for IREE."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION
from kvpass.ir.builder import to_attribute
from kvpass.ir.cache import write_ops
from kvpass.ir.devices import LOOKUP
from kvpass.ir.diagnostics import describe
from kvpass.ir.experts import PROJECTIONS
from kvpass.ir.graph import erase_if_dead, functions, name_of, ops_in
from kvpass.ir.pools import Pools
from kvpass.ir.recurrent import RECURRENT, recurrent_ops
from kvpass.targets.choice import find_target
from kvpass.targets.kernels.dispatch import EXECUTABLE, KernelCalls
from kvpass.targets.kernels.offload_attention import offload_attention
from kvpass.targets.kernels.offload_experts import offload_experts
from kvpass.targets.kernels.offload_linear import offload_embedding, offload_linear
from kvpass.targets.kernels.offload_recurrent import offload_recurrent
from kvpass.targets.kernels.packing import WeightPacker
from kvpass.targets.kernels.unused_columns import drop_unused_columns

log = logging.getLogger(__name__)

STEP_WEIGHT_BYTES = "kvpass.step_weight_bytes"

_HEAVY_OPS = (ATTENTION, *RECURRENT, *PROJECTIONS, "aten.matmul", "aten.mm", "aten.bmm")


@dataclass(frozen=True)
class OffloadToKernels:
    name: ClassVar[str] = "offload-to-kernels"
    target: str = "cpu"
    arch: str | None = None

    def packer(self) -> WeightPacker:
        return WeightPacker(find_target(self.target, self.arch))

    def run(self, module: ir.Operation) -> None:
        calls, blocks, recurrent = KernelCalls(self.packer()), 0, 0
        target = calls.target
        if writes := write_ops(module):
            pools = Pools(module)
            blocks = sum(offload_attention(op, calls, pools) for op in writes)
            recurrent = sum(offload_recurrent(op, calls, pools) for op in recurrent_ops(module))
            pools.finish()
        projections = 0
        for function in functions(module):
            drop_unused_columns(function)
            # Backwards, so that a projection is met at the last op that fuses with it.
            for op in reversed(ops_in(function)):
                if erase_if_dead(op) or not op.results:
                    continue
                if name_of(op) in ("aten.embedding", LOOKUP):
                    offload_embedding(op, calls)
                else:
                    projections += offload_linear(op, calls) or offload_experts(op, calls)
        module.attributes[STEP_WEIGHT_BYTES] = to_attribute(calls.weight_bytes)
        target.check_generated_code(module)
        if entries := list(calls.entries.values()):
            target.define_kernels(module, EXECUTABLE, entries)
        log.debug(
            "%s: %d attention blocks%s and %d projections use %s kernels",
            self.name,
            blocks,
            f", {recurrent} recurrent ops" if recurrent else "",
            projections,
            target.kernels_name,
        )
        heavy = [op for function in functions(module) for op in ops_in(function, *_HEAVY_OPS)]
        for what, count in sorted(
            Counter(f"{name_of(op)} at {describe(op.location)}" for op in heavy).items()
        ):
            log.info("%s: no kernel takes %s (%d in all)", self.name, what, count)


@dataclass(frozen=True)
class OffloadWithWeights(OffloadToKernels):
    """As an export runs it, with the checkpoint at hand."""

    weights: WeightPacker = field(kw_only=True)

    def packer(self) -> WeightPacker:
        return self.weights


def step_weight_bytes(module: ir.Operation) -> int:
    return int(module.attributes[STEP_WEIGHT_BYTES].value) if STEP_WEIGHT_BYTES in module.attributes else 0
