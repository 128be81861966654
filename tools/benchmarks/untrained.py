"""Checkpoints that cost as much to run as real ones, and predict nothing."""

import json
import shutil
from pathlib import Path
from typing import Any

from kvpass.frontend.find_checkpoint import find_checkpoint

# As the hub's files spell them, which every peer's converter reads.
_SHARED: dict[str, Any] = {
    "num_hidden_layers": 2,
    "vocab_size": 8192,  # the head then has about the share of a decode step that it has in the whole model
    "num_attention_heads": 32,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WIDE_MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b-widths": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    },
    "qwen3-30b-a3b-widths": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    },
}
# The fewest layers that keep the whole model's mix of kinds. Their tensors have transformers' names.
MIXED_MODELS: dict[str, dict[str, Any]] = {
    "qwen3.5-9b-widths": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "layer_types": [*["linear_attention"] * 3, "full_attention"],
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gemma-4-e4b-widths": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 7,
        "layer_types": [
            *["sliding_attention"] * 3,
            "full_attention",
            *["sliding_attention"] * 2,
            "full_attention",
        ],
        "num_kv_shared_layers": 3,
        "sliding_window": 512,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": _SHARED["vocab_size"],
        "final_logit_softcapping": 30.0,
    },
}
WIDE_MODELS |= MIXED_MODELS
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def untrained(model: str, parent: Path) -> Path:
    folder = parent / "checkpoints" / f"{Path(model).name}-untrained"
    if not (folder / "model.safetensors").exists():
        import transformers

        transformers.set_seed(0)
        config = transformers.AutoConfig.from_pretrained(model)
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
    }
    mlps, inner = ["mlp"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,), "mlp.gate": (experts, hidden)}
        mlps, inner = [f"mlp.experts.{number}" for number in range(experts)], config["moe_intermediate_size"]
    for mlp in mlps:
        layer |= {f"{mlp}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        layer[f"{mlp}.down_proj"] = (hidden, inner)
    table = (config["vocab_size"], hidden)
    modules = {"model.embed_tokens": table, "model.norm": (hidden,), "lm_head": table} | {
        f"model.layers.{number}.{name}": shape
        for number in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }
    return {f"{name}.weight": shape for name, shape in modules.items()}


def _shapes_in_transformers(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    return {key: tuple(each.shape) for key, each in model.state_dict().items()}


def _write_weights(shapes: dict[str, tuple[int, ...]], path: Path) -> None:
    import torch
    from safetensors.torch import save_file

    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        # Large embeddings keep tokens distinct, so that the router spreads them over all the experts.
        deviation = 1 if name == "model.embed_tokens.weight" else shape[-1] ** -0.5
        values = torch.ones(shape) if len(shape) == 1 else torch.randn(shape, generator=generator) * deviation
        tensors[name] = values.bfloat16()
    save_file(tensors, path, {"format": "pt"})


def _write_tokenizer(size: int, folder: Path) -> None:
    """SmolLM2's, cut to its first tokens. Some peers load no model without one."""
    source = find_checkpoint(_TOKENIZER).folder
    values = json.loads((source / "tokenizer.json").read_bytes())
    bpe = values["model"]
    bpe["vocab"] = {token: number for token, number in bpe["vocab"].items() if number < size}
    bpe["merges"] = [each for each in bpe["merges"] if each.replace(" ", "") in bpe["vocab"]]
    (folder / "tokenizer.json").write_text(json.dumps(values))
    settings = json.loads((source / "tokenizer_config.json").read_bytes())
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "vocab_size": len(bpe["vocab"])}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def wide(name: str, parent: Path, **changes: int) -> Path:
    """A few layers of a large model's widths, with Gaussian weights."""
    folder = parent / "checkpoints" / "-".join([name, *map(str, changes.values())])
    if not (folder / "config.json").exists():  # written last
        config = _SHARED | WIDE_MODELS[name] | changes
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        _write_tokenizer(config["vocab_size"], folder)
        shapes = _shapes_in_transformers(config) if name in MIXED_MODELS else _shapes(config)
        _write_weights(shapes, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder
