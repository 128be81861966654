"""Tiny random checkpoints in which every parameter matters."""

import copy
import json
import shutil

import numpy as np
import safetensors.torch
import torch
import transformers

VOCABULARY = 101

# Sizes that are no multiple of a vector or a panel, so that every edge is met.
DEFAULTS = {
    "hidden_size": 48,
    "intermediate_size": 74,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 96,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
ABSENT = "absent from config.json"


def randomise(model, seed):
    """Fresh models hide faults: their biases are 0, their norms 1 and their attention nearly uniform."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        saved_buffers = [
            (name, each)
            for name, each in model.named_buffers()
            if name.endswith(("correction_bias", "scalar"))
        ]
        for name, parameter in [*model.named_parameters(), *saved_buffers]:
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("A_log"):  # a state that decays fast would hide a stale one
                parameter.copy_(noise - 3)
            elif parameter.dim() > 1 and "norm" not in name:
                parameter.copy_(noise * 1.2 / parameter.shape[-1] ** 0.5)
            else:
                parameter.copy_(noise * 0.3 + (0 if name.endswith("bias") else 1))


def auto_class(config):
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText


def save_tiny_model(folder, model_type="llama", *, dtype=torch.float32, seed=0, **overrides):
    """An override of None is saved as null, and one of ABSENT is left out."""
    values = DEFAULTS | overrides
    if "text_config" in overrides:
        values = copy.deepcopy(overrides) | {"text_config": DEFAULTS | overrides["text_config"]}
    given = {key: value for key, value in values.items() if value != ABSENT}
    config = transformers.AutoConfig.for_model(model_type, **given)
    model = auto_class(config).from_config(config)
    randomise(model, seed)
    model.to(dtype).save_pretrained(folder)
    # transformers saves what it made of a missing or null key.
    edit_config(folder, **{key: value for key, value in overrides.items() if value in (None, ABSENT)})
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value != ABSENT}))


def load_reference(model):
    return auto_class(transformers.AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def reference_logits(reference, ids):
    with torch.no_grad():
        return reference(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


def logits_in_phases(model, ids, prefill=19, chunk=17):
    """Every token's logits, through a prefill, a later chunk and decoding."""
    with model.new_sequence() as sequence:
        runs = [ids[:prefill], ids[prefill : prefill + chunk], *([token] for token in ids[prefill + chunk :])]
        return np.concatenate([sequence.extend(run, all_logits=True) for run in runs])


def changed_copy(checkpoint, folder, change):
    """A copy whose tensors, by key, `change` has edited in place."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    saved = safetensors.torch.load_file(checkpoint / "model.safetensors")
    change(tensors := {key: each.clone() for key, each in saved.items()})
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
