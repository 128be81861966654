"""The last passes, which every module of an artifact goes through."""

from iree.compiler import ir

from kvpass.exporter.options import ExportOptions
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.ir.pass_manager import run_passes
from kvpass.passes.lower_attention import LowerAttention
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.kernels.packing import WeightPacker
from kvpass.targets.offload_to_kernels import OffloadWithWeights
from kvpass.weights.fold import FoldWeights


def lower(
    module: ir.Operation,
    weights: StoredWeights,
    options: ExportOptions,
    arithmetic: Arithmetic,
    head_keys: frozenset[str] = frozenset(),
) -> FoldWeights:
    """Gives the pass whose archive the module needs."""
    target = options.target
    packer = WeightPacker(target, weights.read, arithmetic, head_keys)
    offload = [OffloadWithWeights(target.name, target.arch, weights=packer)] if options.kernels else []
    fold = FoldWeights(weights.read, keeps_narrow=target.widens_weights)
    exchanges = [target.exchange_lowering()] if options.distributed else []
    run_passes(module, [*offload, fold, LowerAttention(), *exchanges])
    return fold
