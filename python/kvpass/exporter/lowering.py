"""The last passes, which every module of an artifact goes through."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from kvpass.exporter.options import ExportOptions
from kvpass.exporter.projections import parameter_keys
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.ir.builder import Builder
from kvpass.ir.pass_manager import run_passes
from kvpass.passes.lower_attention import LowerAttention
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.kernels.packing import WeightPacker
from kvpass.targets.offload import OffloadWithWeights
from kvpass.targets.target import Target
from kvpass.weights.fold import FoldWeights


@dataclass(frozen=True, kw_only=True)
class _HeadAwarePacker(WeightPacker):
    """Keeps the output head's input out of int8."""

    head_keys: frozenset[str]

    def pack(
        self, target: Target, builder: Builder, parts: Sequence[ir.Value]
    ) -> tuple[ir.Value, dict[str, Any]]:
        arithmetic, wide = self.arithmetic, target.fastest_arithmetic.without_int8()
        narrow = [kind for kind in ("int8", "int4") if getattr(arithmetic, kind) == "int8"]
        if narrow and parameter_keys(parts) == self.head_keys:
            arithmetic = replace(arithmetic, **{kind: getattr(wide, kind) for kind in narrow})
        return WeightPacker.pack(replace(self, arithmetic=arithmetic), target, builder, parts)


def lower(
    module: ir.Operation,
    weights: StoredWeights,
    options: ExportOptions,
    arithmetic: Arithmetic,
    head_keys: frozenset[str] = frozenset(),
) -> FoldWeights:
    """Gives the pass whose archive the module needs."""
    target = options.target
    packer = _HeadAwarePacker(weights.read, arithmetic, head_keys=head_keys)
    offload = [OffloadWithWeights(target.name, target.arch, packer)] if options.kernels else []
    fold = FoldWeights(weights.read, widens_late=target.widens_weights)
    run_passes(module, [*offload, fold, LowerAttention()])
    return fold
