"""Has transformers run a mixture's experts through one op, whose sizes do not depend on the routing."""

from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from kvpass.errors import KVPassError

IMPLEMENTATION = "kvpass"

# Imported as ir/experts.py's op. It is only ever traced, so it needs no more than its result's shape.
torch.library.define(
    "kvpass::expert_linear", "(Tensor input, Tensor weight, Tensor? bias, Tensor experts) -> Tensor"
)
torch.library.register_fake(
    "kvpass::expert_linear",
    lambda rows, weight, bias, experts: rows.new_empty(*experts.shape, weight.shape[1]),
)


def _project(module: Any, name: str, rows: Any, experts: Any) -> Any:
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return torch.ops.kvpass.expert_linear(rows, weight.mT if module.is_transposed else weight, bias, experts)


def _run_experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    rows = hidden_states[:, None]
    if module.has_gate:
        inner = module._apply_gate(_project(module, "gate_up_proj", rows, top_k_index))
    else:
        inner = module.act_fn(_project(module, "up_proj", rows, top_k_index))
    outer = _project(module, "down_proj", inner, top_k_index)
    if module.has_post_expert_norm:  # a choice at a time, as it takes plain rows
        choices = zip(outer.unbind(1), top_k_index.unbind(1), strict=True)
        outer = torch.stack([module._apply_post_expert_norm(*each) for each in choices], 1)
    return (outer * top_k_weights[..., None]).sum(1)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _run_experts)


def use_traceable_experts(model: Any) -> None:
    """Experts that do not go through transformers' registry are left as they are."""
    for module in model.modules():
        if not hasattr(module, "has_post_expert_norm"):
            continue
        # transformers calls the gate on [tokens * choices, width], and we on [tokens, choices, width].
        if module.has_gate:
            sample = torch.linspace(-3, 3, 24 * module.gate_up_proj.shape[2 if module.is_transposed else 1])
            flat, nested = (module._apply_gate(sample.view(*rows, -1)) for rows in ((24,), (4, 6)))
            if not torch.allclose(flat.flatten(), nested.flatten(), equal_nan=True):
                raise KVPassError(f"the gate of {type(module).__name__} does not treat each row on its own")
        module.config._experts_implementation_internal = IMPLEMENTATION
