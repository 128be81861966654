"""The model that is traced: in f32, with real buffers, and parameters whose memory is never touched."""

from typing import Any

import torch
from transformers.initialization import no_init_weights

from kvpass.frontend.checkpoint import Checkpoint
from kvpass.frontend.experts import use_traceable_experts
from kvpass.frontend.hf_model import EAGER, auto_class, load_config, refusing
from kvpass.frontend.text_part import text_part, without_unbuildable_towers
from kvpass.planning.rope import depends_on_length


def _freeze_rope_tables(model: Any) -> None:
    """Marks dynamic RoPE as default, so that it keeps its initial table, the one for short texts."""

    def frozen(kind: Any) -> Any:
        if isinstance(kind, dict):
            return {layer_type: frozen(each) for layer_type, each in kind.items()}
        return "default" if depends_on_length(kind) else kind

    for module in model.modules():
        if hasattr(module, "rope_type"):
            module.rope_type = frozen(module.rope_type)


def build_skeleton(checkpoint: Checkpoint, *, stops_at_rope_switch: bool, loaded: Any = None) -> Any:
    """With the vocabulary of the `loaded` model, which an adapter may have resized."""
    config = load_config(checkpoint)
    if checkpoint.adapter and loaded is not None:
        config.get_text_config().vocab_size = loaded.config.get_text_config().vocab_size
    with (
        refusing("transformers cannot build the model"),
        no_init_weights(),
        without_unbuildable_towers(config),
    ):
        model = auto_class(checkpoint, config).from_config(
            config, dtype=torch.float32, trust_remote_code=checkpoint.runs_own_code, **EAGER
        )
        model = text_part(model)
        use_traceable_experts(model)
    if stops_at_rope_switch:
        _freeze_rope_tables(model)
    # Untied: only the loaded model knows which weights really are the same.
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.nn.Parameter(torch.empty_like(parameter), requires_grad=False))
    return model.eval()
