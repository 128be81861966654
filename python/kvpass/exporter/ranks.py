"""`--distributed`: a module and an archive for each rank."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from iree.compiler import ir

from kvpass.artifact.manifest import CacheTensor, Interface
from kvpass.artifact.ranks import rank_files
from kvpass.exporter.progress import stage
from kvpass.ir.cache import CacheSizes
from kvpass.ir.pass_manager import run_passes
from kvpass.passes.extract_rank import ExtractRank
from kvpass.planning.plan import Plan
from kvpass.targets.cache_access import describe_caches
from kvpass.targets.compile import compile_module
from kvpass.targets.cpu.lower_exchanges import LowerExchanges
from kvpass.targets.entry_points import add_entry_points
from kvpass.targets.offload import step_weight_bytes
from kvpass.targets.target import Target
from kvpass.weights.fold import FoldWeights


def compile_ranks(
    module: ir.Operation,
    lower: Callable[[ir.Operation], FoldWeights],
    plan: Plan,
    interface: Interface,
    parameters: dict[str, bytes],
    target: Target,
    folder: Path,
) -> tuple[Interface, list[CacheTensor]]:
    """Gives the interface and the caches of all ranks together. Every archive gets the `parameters`."""
    caches, weight_bytes = [], 0
    for rank in range(interface.devices):
        with stage(f"compiling rank {rank}"):
            own, (module_file, weights_file) = module.clone(ip=False).operation, rank_files(rank)
            run_passes(own, [ExtractRank(rank)])
            write_weights = partial(lower(own).write_archive, folder / weights_file, parameters)
            run_passes(own, [LowerExchanges()])
            weight_bytes += step_weight_bytes(own)
            add_entry_points(own, replace(interface, devices=1), CacheSizes.read(own), target)
            caches += describe_caches(own, plan, rank)
            compile_module(own, target, folder / module_file, meanwhile=write_weights)
    caches.sort(key=lambda each: (each.layer, each.device))
    return replace(interface, step_weight_bytes=weight_bytes), caches
