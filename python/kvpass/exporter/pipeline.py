"""The way from a checkpoint to an artifact."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from iree.compiler import ir

from kvpass.artifact.flag_files import write_flag_files
from kvpass.artifact.folder import writing_artifact, writing_ir
from kvpass.artifact.generation_config import refusal_of
from kvpass.artifact.manifest import (
    DISTRIBUTED_VERSION,
    ENTRY_POINTS,
    FORMAT_VERSION,
    MODULE_FILE,
    SIZES_PARAMETER,
    WEIGHTS_FILE,
    Manifest,
)
from kvpass.artifact.manifest_parts import Source, Work
from kvpass.artifact.vision import VISION_MODULE_FILE
from kvpass.exporter.checks import (
    check_as_planned,
    check_reach,
    interface_of,
    warnings_of,
)
from kvpass.exporter.lowering import lower
from kvpass.exporter.options import ExportOptions, tool_versions
from kvpass.exporter.position_shift import largest_shift
from kvpass.exporter.precision import choose_precision
from kvpass.exporter.probe import probe_length
from kvpass.exporter.progress import progress, warn
from kvpass.exporter.ranks import compile_ranks
from kvpass.exporter.sample_texts import PROBE, sample_ids
from kvpass.exporter.summary import describe_devices, describe_layers, describe_target
from kvpass.exporter.traced_plan import with_traced_layers, with_traced_stages, with_traced_state
from kvpass.exporter.vision import export_vision_tower
from kvpass.exporter.work import count_work
from kvpass.frontend.adapter import merge_adapter
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.frontend.hf_model import load_model
from kvpass.frontend.importer import import_text_model
from kvpass.frontend.skeleton import build_skeleton
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.frontend.text import TextFormat, load_text_format
from kvpass.frontend.text_files import save_text_files
from kvpass.frontend.trace import LengthBranchError, takes_plain_positions, trace
from kvpass.ir.attention import decoder_function
from kvpass.ir.cache import CacheSizes
from kvpass.ir.diagnostics import RefusalError, TooLongError
from kvpass.ir.graph import functions
from kvpass.ir.pass_manager import mlir_context, run_passes
from kvpass.passes.analysis.position_tables import check_position_tables
from kvpass.passes.analysis.token_locality import check_token_locality
from kvpass.passes.inject_causal_mask import InjectCausalMask
from kvpass.passes.pipeline import ExportPipeline
from kvpass.passes.raise_attention import UNDERSTOOD_OPS
from kvpass.planning.limits import MAX_CONTEXT
from kvpass.planning.placement import Placement
from kvpass.planning.plan import Plan, make_plan
from kvpass.quantisation.scaled_activations import scale_activations_like
from kvpass.sizes import format_size
from kvpass.targets.cache_access import describe_caches, describe_states
from kvpass.targets.compile import compile_commands, compile_module
from kvpass.targets.entry_points import add_entry_points
from kvpass.targets.offload_to_kernels import step_weight_bytes
from kvpass.weights.parameters import parameters_of, write_parameters

log = logging.getLogger(__name__)

# How far an export is checked unasked: for a model that states no context, and for any.
_LONGEST_UNSTATED, _LONGEST_CONTEXT = 2**17, 2**24


def _make_plan(checkpoint: Checkpoint, placement: Placement) -> Plan:
    plan = make_plan(checkpoint.folder, placement)
    plan.check_exportable(is_trusted=checkpoint.is_trusted, has_adapter=checkpoint.adapter is not None)
    return plan


def _import(
    skeleton: Any, weights: StoredWeights, plan: Plan, gives_positions: bool = True
) -> tuple[ir.Module, int]:
    """The module, and the longest context that its trace allows."""
    own = min(plan.model_context or _LONGEST_UNSTATED, plan.rope_switch or MAX_CONTEXT, _LONGEST_CONTEXT)
    try:
        program, longest = trace(
            skeleton, plan.usable_context, max(plan.usable_context, own), UNDERSTOOD_OPS, gives_positions
        )
    except LengthBranchError as error:
        if plan.sparse_limit:
            raise LengthBranchError(f"{error} ({plan.sparse_limit})") from error
        raise
    return import_text_model(program, weights), longest


def _as_far_as(check: Callable[[int], None], context: int, longest: int) -> int:
    """Gives the length that it passed with: `longest` if it can, and at least `context`."""
    try:
        check(longest)
    except RefusalError as error:
        if longest <= context:
            raise
        shorter = error.limit if isinstance(error, TooLongError) else context
        return _as_far_as(check, context, max(min(shorter, longest - 1), context))
    return longest


def _pipeline(plan: Plan, added: dict[str, list[Any]]) -> ExportPipeline:
    placement = plan.placement
    return ExportPipeline(
        devices=placement.devices,
        shares=placement.shares_flag or "",
        split=placement.split,
        kv_repeat=placement.kv_repeat,
        context=plan.usable_context,
        max_sequences=placement.max_sequences,
        kv_dtype=placement.assumed_dtype,
        latent=plan.kind == "mla",
        added=added,
    )


def _replace_masks(module: ir.Operation, context: int, longest: int) -> int:
    """They are checked beyond the context, as a load may choose a longer one."""
    longest = _as_far_as(partial(check_position_tables, decoder_function(module)), context, longest)
    return _as_far_as(lambda length: run_passes(module, [InjectCausalMask(length)]), context, longest)


def _raise_attention(module: ir.Operation, pipeline: ExportPipeline, longest: int) -> int:
    for each in pipeline.to_attention():
        if isinstance(each, InjectCausalMask):
            longest = _replace_masks(module, each.context, longest)
        else:
            run_passes(module, [each])
    for function in functions(module):  # before the probe runs them
        check_token_locality(function)
    return longest


def rehearse(checkpoint: Checkpoint, options: ExportOptions) -> None:
    """Refuses what an export would, as far as that takes no weights. It is quicker than downloading them."""
    plan, passes_log = _make_plan(checkpoint, options.placement), logging.getLogger("kvpass.passes")
    pipeline = _pipeline(plan, options.added_passes.by_point())
    with mlir_context(), progress("checking the model before downloading its weights"), ExitStack() as stack:
        stack.callback(passes_log.setLevel, passes_log.level)
        passes_log.setLevel(logging.WARNING)  # the export itself reports
        skeleton = build_skeleton(checkpoint, stops_at_rope_switch=plan.rope_switch is not None)
        owner, longest = _import(skeleton, StoredWeights(skeleton, "checkpoint"), plan)
        run_passes(owner.operation, pipeline.after_import())
        _raise_attention(owner.operation, pipeline, longest)
        run_passes(owner.operation, pipeline.to_caches())


def _probe_ids(plan: Plan, model: Any, text: TextFormat, work: Work) -> list[int]:
    vocab_size, width = model.get_input_embeddings().weight.shape
    length = min(probe_length(work.for_each_token + vocab_size * width), plan.usable_context)
    return sample_ids(PROBE, text.encode if text.tokenizer else None, vocab_size, length)


def _commands_of(folder: Path, options: ExportOptions) -> dict[str, list[list[str]]]:
    commands = {}
    for name in sorted(path.name for path in folder.glob("*.vmfb")):
        devices = options.placement.devices if name == MODULE_FILE else 1
        commands[name] = compile_commands(options.target, devices, is_decoder=name != VISION_MODULE_FILE)
    return commands


def run_pipeline(
    checkpoint: Checkpoint,
    source: Source,
    options: ExportOptions,
    digest: str,
    folder: Path,
    compile_to: str,
    check_unchanged: Callable[[], None],
) -> None:
    plan = _make_plan(checkpoint, options.placement)
    pipeline = _pipeline(plan, options.added_passes.by_point())
    model = load_model(checkpoint)
    text = load_text_format(checkpoint, model.config)
    if text.tokenizer is None and not text.refusal:
        log.info("tokenizer: none found; the artifact runs on token ids")
    warn(warnings := [*warnings_of(checkpoint, plan), *text.warnings])
    if checkpoint.adapter:
        with progress("merging the adapter"):
            model = merge_adapter(model, checkpoint.adapter)
    weights = StoredWeights(model, options.weights)
    with mlir_context():
        with progress("tracing"):
            skeleton = build_skeleton(
                checkpoint, stops_at_rope_switch=plan.rope_switch is not None, loaded=model
            )
            scale_activations_like(skeleton, model)
            owner, longest = _import(skeleton, weights, plan, takes_plain_positions(model))
            module = owner.operation
            traced = parameters_of(module)  # all of them, so that one archive serves both kinds of IR
            run_passes(module, pipeline.after_import())
        if compile_to != "torch":
            with progress("rewriting"):
                longest = _raise_attention(module, pipeline, longest)
                plan, differences = with_traced_layers(module, plan, longest)
                log.info("\n".join(describe_layers(plan)))
                work = count_work(module)
                # The probe runs on the checkpoint's weights: rounding them first would double that work.
                ids, originals = _probe_ids(plan, model, text, work), StoredWeights(model, "checkpoint")
                precision = choose_precision(module, options, ids, weights.read, originals.read)
                warn(precision.warnings)
                plan = replace(plan, layer_dtypes=precision.layer_dtypes)
                shift = largest_shift(module, weights.read)
                run_passes(module, pipeline.to_caches())
                plan, of_state = with_traced_state(module, plan)
                plan, of_stages = with_traced_stages(module, plan)
                if pipeline.added:
                    check_as_planned(module, plan)
                warn(differences := differences + of_state + of_stages)
                log.info("\n".join(describe_devices(plan, longest)))
        if compile_to != "vmfb":
            size = format_size(sum(each.byte_size for each in traced.values()))
            with progress(f"writing the IR and {size} of weights"), writing_ir(folder, compile_to) as paths:
                paths[0].write_text(module.get_asm(enable_debug_info=True), encoding="utf-8")
                write_parameters(paths[1], traced, weights.read)
                check_unchanged()
            return

        log.info(describe_target(options))
        interface, sizes = interface_of(module, model, plan, longest, shift), CacheSizes.read(module)
        with writing_artifact(folder) as new:
            text_settings = save_text_files(checkpoint, text, model, new)
            warn(limits := list(filter(None, [refusal_of(text_settings.generation)])))
            defaults = np.array([sizes.slots, sizes.context, *sizes.pages], "<i8").tobytes()
            states = describe_states(module)
            lowered = partial(
                lower,
                weights=weights,
                options=options,
                arithmetic=precision.arithmetic,
                head_keys=precision.head_keys,
            )
            if options.distributed:
                interface, caches = compile_ranks(
                    module, lowered, plan, interface, {SIZES_PARAMETER: defaults}, options.target, new
                )
                check_reach([*caches, *states], sizes, options.target)
            else:
                with progress("lowering"):
                    write_weights = partial(
                        lowered(module).write_archive, new / WEIGHTS_FILE, {SIZES_PARAMETER: defaults}
                    )
                    interface = replace(interface, step_weight_bytes=step_weight_bytes(module))
                    add_entry_points(module, interface, sizes, options.target)
                    caches = describe_caches(module, plan)
                    check_reach([*caches, *states], sizes, options.target)
                with progress("compiling"):
                    compile_module(module, options.target, new / MODULE_FILE, meanwhile=write_weights)
                write_flag_files(new, interface, options.target.description.device_uri)
            export_vision_tower(skeleton, weights, options, new)
            check_unchanged()
            planned = plan.as_dict(weights=False)
            Manifest(
                hash=digest,
                source=source,
                options=options.as_dict() | {"activations": precision.activations},
                asked_activations=options.activations,
                arithmetic=asdict(precision.arithmetic),
                original_kv_heads=planned["kv_heads"],
                effective_kv_heads=planned["effective_kv_heads"],
                plan=planned,
                interface=interface,
                entry_points=ENTRY_POINTS,
                caches=caches,
                states=states,
                pools=list(sizes.pools),
                work=work,
                target=options.target.description,
                text=text_settings,
                tool_versions=tool_versions(),
                files={path.name: path.stat().st_size for path in sorted(new.iterdir()) if path.is_file()},
                checksums={},
                compile_commands=_commands_of(new, options),
                changes=options.added_passes.identity,
                format_version=DISTRIBUTED_VERSION if options.distributed else FORMAT_VERSION,
                warnings=[*warnings, *differences, *precision.warnings, *limits],
            ).write(new)
