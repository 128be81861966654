"""The way from a checkpoint to an artifact."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from iree.compiler import ir

from kvpass.artifact.flag_files import write_flag_files
from kvpass.artifact.folder import staging, write_whole
from kvpass.artifact.manifest import (
    ENTRY_POINTS,
    IR_FILES,
    MODULE_FILE,
    WEIGHTS_FILE,
    Manifest,
    Source,
    Target,
    Work,
)
from kvpass.exporter.checks import (
    check_against_plan,
    check_cache_bytes,
    check_exportable,
    check_windows,
    interface_of,
    shortest_ring,
    usable_context,
    warn_of_limits,
)
from kvpass.exporter.lowering import lower
from kvpass.exporter.options import ExportOptions, tool_versions
from kvpass.exporter.position_shift import largest_shift
from kvpass.exporter.progress import stage
from kvpass.exporter.vision import export_vision_tower
from kvpass.exporter.work import count_work
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.frontend.hf_model import file_dtypes, load_model
from kvpass.frontend.hollow_model import hollow_model
from kvpass.frontend.importer import import_text_model
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.frontend.text import save_text_files
from kvpass.frontend.trace import check_default_positions, trace
from kvpass.ir.pass_manager import mlir_context, run_passes
from kvpass.passes.absorb_latent import AbsorbLatent
from kvpass.passes.inject_causal_mask import InjectCausalMask
from kvpass.passes.inject_kv_cache import InjectKVCache
from kvpass.passes.inject_positions import InjectPositions
from kvpass.passes.inject_rows import InjectRows
from kvpass.passes.raise_attention import RaiseAttention
from kvpass.passes.reduce_angles import ReduceAngles
from kvpass.passes.replicate_kv_heads import ReplicateKVHeads
from kvpass.passes.shard import Shard
from kvpass.planning.plan import Plan, make_plan
from kvpass.targets.cache_access import add_cache_access
from kvpass.targets.choice import Hardware
from kvpass.targets.compile import compile_module
from kvpass.targets.entry_points import add_entry_points
from kvpass.targets.gpu.architectures import Gpu
from kvpass.targets.offload import step_weight_bytes


def _rewrite(module: ir.Operation, plan: Plan) -> Work:
    placement = plan.placement
    run_passes(module, [RaiseAttention(), *([AbsorbLatent()] if plan.kind == "mla" else [])])
    check_against_plan(module, plan)
    run_passes(module, [InjectPositions(), InjectCausalMask(plan.context)])
    check_windows(module, plan)
    rings, work = shortest_ring(plan) is not None, count_work(module)
    run_passes(
        module,
        [
            ReduceAngles(),
            InjectRows(),
            ReplicateKVHeads(placement.kv_repeat, placement.devices, placement.split),
            Shard(placement.devices, placement.split),
            InjectKVCache(plan.context, placement.max_sequences, placement.kv_dtype, rings),
        ],
    )
    check_cache_bytes(module, plan)
    return work


def _target_of(hardware: Hardware) -> Target:
    if isinstance(hardware, Gpu):
        return Target(hardware.target, hardware.name, machine="", cpu_features=[])
    return Target(hardware.target, hardware.name, hardware.machine, list(hardware.features))


def _activations(options: ExportOptions, weights: StoredWeights) -> str:
    """What the module computes with, which is f32 unless a CPU kernel meets integer weights."""
    return options.activations if options.products and weights.has_integers else "f32"


def run_pipeline(
    checkpoint: Checkpoint, source: Source, options: ExportOptions, digest: str, folder: Path, last_stage: str
) -> None:
    plan = make_plan(checkpoint.folder, options.placement)
    check_exportable(plan)
    warn_of_limits(checkpoint, plan)
    model = load_model(checkpoint)
    weights = StoredWeights(model, options.weights, file_dtypes(checkpoint))
    with mlir_context():
        with stage("tracing"):
            check_default_positions(model)
            hollow = hollow_model(checkpoint, stops_at_rope_switch=plan.rope_switch is not None)
            owner = import_text_model(trace(hollow, usable_context(plan)), weights)
            module = owner.operation
        if last_stage != "torch":
            with stage("rewriting"):
                work = _rewrite(module, plan)
        if last_stage != "vmfb":
            write_whole(folder / IR_FILES[last_stage], module.get_asm(enable_debug_info=True))
            return

        interface = replace(
            interface_of(module, model, plan), largest_shift=largest_shift(module, weights.read)
        )
        with staging(folder) as new:
            text = save_text_files(checkpoint, model, new)
            with stage("lowering"):
                write_weights = partial(lower(module, weights, options).write_archive, new / WEIGHTS_FILE)
                interface = replace(interface, step_weight_bytes=step_weight_bytes(module))
                add_entry_points(module, interface, options.hardware)
                caches = add_cache_access(module, plan)
            with stage("compiling"):
                compile_module(module, options.hardware, new / MODULE_FILE, meanwhile=write_weights)
            export_vision_tower(hollow, weights, options, new)
            write_flag_files(new, interface, options.hardware.target)
            checkpoint.check_unchanged()
            planned = plan.as_dict(weights=False)
            Manifest(
                hash=digest,
                source=source,
                options=options.as_dict() | {"activations": _activations(options, weights)},
                original_kv_heads=planned["kv_heads"],
                effective_kv_heads=planned["effective_kv_heads"],
                plan=planned,
                interface=interface,
                entry_points=ENTRY_POINTS,
                caches=caches,
                work=work,
                target=_target_of(options.hardware),
                text=text,
                tool_versions=tool_versions(),
                files={path.name: path.stat().st_size for path in sorted(new.iterdir()) if path.is_file()},
            ).write(new)
