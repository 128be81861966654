"""`--distributed`: a module and an archive for each rank. Ranks that differ only in weights compile once."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from iree.compiler import ir

from kvpass.artifact.manifest_parts import CacheTensor, Interface
from kvpass.artifact.ranks import rank_files
from kvpass.exporter.progress import progress
from kvpass.ir.builder import Builder, to_attribute
from kvpass.ir.cache import CacheSizes
from kvpass.ir.devices import LOOKUP
from kvpass.ir.graph import functions, ops_in
from kvpass.ir.pass_manager import run_passes
from kvpass.ir.ranks import RANK
from kvpass.passes.extract_rank import ExtractRank
from kvpass.planning.plan import Plan
from kvpass.targets.cache_access import describe_caches
from kvpass.targets.compile import compile_module, copy_module
from kvpass.targets.entry_points import add_entry_points
from kvpass.targets.offload_to_kernels import step_weight_bytes
from kvpass.targets.target import Target
from kvpass.weights.fold import FoldWeights


def _store_first_ids(module: ir.Operation) -> None:
    """Where a rank's part of the vocabulary starts goes into its archive, and so stays out of its code."""
    for op in (op for function in functions(module) for op in ops_in(function, LOOKUP)):
        if first_id := op.attributes["first_id"].value:
            builder = Builder(op)
            op.operands[1] = builder.pointwise("sub.Tensor", op.operands[1], builder.integers([first_id]), 1)
            op.attributes["first_id"] = to_attribute(0)


def _digest(module: ir.Operation) -> bytes:
    return hashlib.sha256(module.get_asm().encode()).digest()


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
    compiled: dict[bytes, Path] = {}
    for rank in range(interface.devices):
        with progress(f"compiling rank {rank}"):
            own, (module_file, weights_file) = module.clone(ip=False).operation, rank_files(rank)
            run_passes(own, [ExtractRank(rank)])
            _store_first_ids(own)
            write_weights = partial(lower(own).write_archive, folder / weights_file, parameters)
            weight_bytes += step_weight_bytes(own)
            caches += describe_caches(own, plan, rank)
            del own.attributes[RANK]
            output = folder / module_file
            if (first := compiled.setdefault(_digest(own), output)) == output:
                add_entry_points(own, replace(interface, devices=1), CacheSizes.read(own), target)
                compile_module(own, target, output, meanwhile=write_weights)
            else:
                copy_module(first, output)
                write_weights()
    caches.sort(key=lambda each: (each.layer, each.device))
    return replace(interface, step_weight_bytes=weight_bytes), caches
