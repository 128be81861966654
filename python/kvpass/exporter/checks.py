"""What an export warns of, refuses for its size, and tells the module's callers."""

from dataclasses import replace
from typing import Any

from iree.compiler import ir

from kvpass.artifact.manifest_parts import CacheTensor, Interface, StateTensor
from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.ir.attention import decoder_function
from kvpass.ir.builder import device_of
from kvpass.ir.cache import CacheSizes, CacheWrite, write_ops
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import block_of, terminator
from kvpass.ir.signature import roles
from kvpass.ir.tensors import shape_of
from kvpass.planning.plan import Plan
from kvpass.targets.target import Target


def warnings_of(checkpoint: Checkpoint, plan: Plan) -> list[str]:
    warnings = []
    if plan.usable_context < plan.context:
        warnings.append(
            f"the model changes its RoPE table beyond {plan.rope_switch} tokens, so sequences stop there"
        )
    if checkpoint.has_own_code and not checkpoint.is_trusted:
        warnings.append("the model comes with code of its own, which is not run without --trust-remote-code")
    return warnings


def check_as_planned(module: ir.Operation, plan: Plan) -> None:
    """After a user's passes: the manifest describes the module by the plan, and the runtime trusts it."""
    if roles(decoder_function(module)) != ["embeddings", "positions", "indices", "rows", "slots"]:
        raise KVPassError("an added pass changed the decoder's arguments, which the entry points need")
    for op in write_ops(module):
        cache = CacheWrite.read(op).cache
        layer = int(cache.name.split(".")[1])
        planned = plan.specs_of(layer)[device_of(op) or 0] if layer < len(plan.cached_layers) else None
        if planned is None or replace(cache.spec, token_part=0) != replace(planned, token_part=0):
            raise RefusalError(
                op,
                f"an added pass changed the type, heads or shape of layer {layer}'s cache; "
                "in an export, --kv-dtype, --kv-repeat and --devices do that",
            )


def check_reach(caches: list[CacheTensor | StateTensor], sizes: CacheSizes, target: Target) -> None:
    """Of the default sizes, which stock tools load unchecked."""
    largest = max(each.byte_size * sizes.pages[each.pool] for each in caches)
    if 0 < (limit := target.description.largest_buffer) <= largest:
        raise KVPassError(
            f"a layer's cache takes {largest / 2**30:.1f} GiB, "
            f"but a GPU kernel reaches under {limit / 2**30:g}; "
            "use more --devices, or a smaller --context or --max-sequences"
        )


def interface_of(
    module: ir.Operation, model: Any, plan: Plan, longest_context: int, largest_shift: int
) -> Interface:
    vocab_size = model.get_input_embeddings().weight.shape[0]
    width = shape_of(block_of(decoder_function(module)).arguments[0])[-1]
    context = plan.usable_context
    rings = [
        (pool.pages_held(context) * pool.page_tokens, pool.window)
        for pool in CacheSizes.read(module).pools
        if pool.window
    ]
    rings = [(tokens, window) for tokens, window in rings if tokens < context]
    return Interface(
        vocab_size,
        shape_of(terminator(decoder_function(module)).operands[0])[-1],
        width,
        context,
        plan.placement.max_sequences,
        longest_context,
        plan.placement.devices,
        ring=min((tokens for tokens, _ in rings), default=0),
        ring_slack=min((tokens - window for tokens, window in rings), default=0),
        rope_switch=plan.rope_switch or 0,
        largest_shift=largest_shift,
        step_weight_bytes=0,  # known once the module is lowered
    )
