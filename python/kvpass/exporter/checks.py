"""Holds the config's reading against the traced IR. Neither is trusted alone."""

from dataclasses import replace
from typing import Any

from iree.compiler import ir

from kvpass.artifact.manifest import Interface
from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import Checkpoint
from kvpass.ir.attention import Attention, attention_ops, decoder_function
from kvpass.ir.builder import device_of
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import terminator
from kvpass.ir.tensors import shape_of
from kvpass.planning.cache import tokens_kept
from kvpass.planning.plan import Plan

_COMPARED = {
    "query_heads": "query heads",
    "kv_heads": "KV heads",
    "key_width": "as its key width",
    "value_width": "as its value width",
}


def warnings_of(checkpoint: Checkpoint, plan: Plan) -> list[str]:
    warnings = []
    if usable_context(plan) < plan.context:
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


def check_cache_bytes(module: ir.Operation, plan: Plan) -> None:
    sizes = [0] * plan.placement.devices
    for op in attention_ops(module):
        sizes[device_of(op) or 0] += Attention.read(op).cache_bytes
    if tuple(sizes) != plan.cache_bytes:
        raise KVPassError(f"the plan gives caches of {list(plan.cache_bytes)} bytes, but the IR has {sizes}")


def check_windows(module: ir.Operation, plan: Plan) -> None:
    """A ring sized for another window would lose keys that are still needed."""
    for op, layer in zip(attention_ops(module), plan.cached_layers, strict=True):
        window = Attention.read(op).window
        if shortest_ring(plan) and tokens_kept(plan.context, window) != tokens_kept(
            plan.context, layer.window
        ):
            raise RefusalError(
                op,
                f"by the config, layer {layer.index} has window {layer.window}, but its mask has {window}",
            )


def shortest_ring(plan: Plan) -> tuple[int, int] | None:
    """Its tokens and its slack."""
    window = min(layer.window or plan.context for layer in plan.cached_layers)
    ring = tokens_kept(plan.context, window)
    return (ring, ring - window) if ring < plan.context else None


def usable_context(plan: Plan) -> int:
    return min(plan.context, plan.rope_switch or plan.context)


def interface_of(module: ir.Operation, model: Any, plan: Plan, largest_shift: int) -> Interface:
    vocab_size, width = model.get_input_embeddings().weight.shape
    logit_count = shape_of(terminator(decoder_function(module)).operands[0])[-1]
    ring, ring_slack = shortest_ring(plan) or (0, 0)
    return Interface(
        vocab_size,
        logit_count,
        width,
        usable_context(plan),
        plan.placement.max_sequences,
        plan.placement.devices,
        ring=ring,
        ring_slack=ring_slack,
        rope_switch=plan.rope_switch or 0,
        largest_shift=largest_shift,
        step_weight_bytes=0,  # known once the module is lowered
    )
