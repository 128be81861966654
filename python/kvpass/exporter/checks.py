"""Holds the config's reading against the traced IR. Neither is trusted alone."""

from collections import Counter
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from kvpass.artifact.manifest import CacheTensor, Interface
from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.ir.attention import Attention, attention_ops, decoder_function
from kvpass.ir.builder import device_of
from kvpass.ir.cache import CacheSizes, CacheWrite, write_ops
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import block_of, terminator
from kvpass.ir.tensors import shape_of
from kvpass.planning.plan import Plan
from kvpass.targets.target import Target

_COMPARED = {
    "query_heads": "query heads",
    "kv_heads": "KV heads",
    "key_width": "as its key width",
    "value_width": "as its value width",
}


def warnings_of(checkpoint: Checkpoint, plan: Plan) -> list[str]:
    warnings = []
    if plan.usable_context < plan.context:
        warnings.append(
            f"the model changes its RoPE table beyond {plan.rope_switch} tokens, so sequences stop there"
        )
    if checkpoint.has_own_code and not checkpoint.is_trusted:
        warnings.append("the model comes with code of its own, which is not run without --trust-remote-code")
    return warnings


def check_against_plan(module: ir.Operation, plan: Plan) -> None:
    traced = attention_ops(module)
    if len(traced) != len(plan.cached_layers):
        raise KVPassError(
            f"the config reads as {len(plan.cached_layers)} attention layers, but the trace has {len(traced)}"
        )
    for op, layer in zip(traced, plan.cached_layers, strict=True):
        attention = Attention.read(op)
        if layer.latent and not attention.latent:
            raise RefusalError(
                op, f"by the config, layer {layer.index} has latent attention, but not in a form we know"
            )
        # The plan counts a latent and its RoPE part; the op's key is both, and its value the latent.
        planned = (
            replace(layer, key_width=layer.head_elements, value_width=layer.key_width)
            if layer.latent
            else layer
        )
        for field, what in _COMPARED.items():
            if getattr(attention, field) != getattr(planned, field):
                raise RefusalError(
                    op,
                    f"by the config, layer {layer.index} has {getattr(planned, field)} {what}, "
                    f"but the trace has {getattr(attention, field)}",
                )


def check_caches(module: ir.Operation, plan: Plan) -> None:
    layers: Counter[int] = Counter()
    for op in write_ops(module):
        device = device_of(op) or 0
        planned, traced = plan.specs_of(layers[device])[device], CacheWrite.read(op).cache.spec
        if planned != traced:
            raise RefusalError(
                op, f"by the config, layer {layers[device]} has {planned}, but the trace has {traced}"
            )
        layers[device] += 1


def check_reach(caches: list[CacheTensor], sizes: CacheSizes, target: Target) -> None:
    """Of the default sizes, which stock tools load unchecked."""
    largest = max(each.byte_size * sizes.pages[each.pool] for each in caches)
    if 0 < (limit := target.description.largest_buffer) <= largest:
        raise KVPassError(
            f"a layer's cache takes {largest / 2**30:.1f} GiB, "
            f"but a GPU kernel reaches under {limit / 2**30:g}; "
            "use more --devices, or a smaller --context or --max-sequences"
        )


def with_traced_windows(module: ir.Operation, plan: Plan, longest_context: int) -> Plan:
    """A window that is never reached may or may not show in the mask. Any other must be the config's."""
    windows = [Attention.read(op).window for op in attention_ops(module)]
    for op, layer, window in zip(attention_ops(module), plan.cached_layers, windows, strict=True):
        own, planned = (min(each or longest_context, longest_context) for each in (window, layer.window))
        if own != planned and any(
            each.window and each.window < longest_context for each in plan.cached_layers
        ):
            raise RefusalError(
                op,
                f"by the config, layer {layer.index} has window {layer.window}, but its mask has {window}",
            )
    return plan.with_windows(windows)


def interface_of(
    module: ir.Operation, model: Any, plan: Plan, longest_context: int, largest_shift: int
) -> Interface:
    vocab_size = model.get_input_embeddings().weight.shape[0]
    width = shape_of(block_of(decoder_function(module)).arguments[0])[-1]
    context = plan.usable_context
    rings = [
        (pool.pages_held(context) * pool.page_tokens, pool.window) for pool in CacheSizes.read(module).pools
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
