"""Exports the tests' tiny models, each with transformers' logits beside it."""

import sys
from pathlib import Path

import torch
from scales import Scale

import kvpass
from kvpass.artifact.manifest import read_manifest
from kvpass.exporter.verify import Verifier

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support.families import FAMILIES
from support.tiny_models import save_tiny_model

_TOKENS = 200  # enough for the large tiles, and to divide the keys
_SIZES = {"hidden_size": 96, "intermediate_size": 160, "max_position_embeddings": 256}
# A family, changes to its config, and the export's options. Between them, they run every kernel of lib/cuda.
MODELS = {
    "bf16": ("llama", {}, {"kv_dtype": "f32"}),
    "int4, f16 cache": ("llama", {"head_dim": 128}, {"weights": "int4", "kv_dtype": "f16"}),
    "f16, windowed": ("gemma2", {"dtype": torch.float16}, {"kv_dtype": "f32"}),
    "int8": ("llama", {}, {"weights": "int8", "kv_dtype": "f32"}),
    "int4": ("llama", {}, {"weights": "int4", "kv_dtype": "f32"}),
    "default options": ("qwen3", {"head_dim": 64}, {}),
    "windowed, bf16 cache": ("gemma3", {"head_dim": 256, "query_pre_attn_scalar": 256}, {"kv_dtype": "bf16"}),
    "experts": ("qwen3_moe", {}, {"kv_dtype": "f32"}),
    "latent": ("deepseek_v3", {}, {"kv_dtype": "f32"}),
    "hybrid": ("qwen3_next", {}, {"kv_dtype": "f32"}),
}


def export_tiny_models(folder: Path, scratch: Path, scale: Scale) -> None:
    for name, (family, changes, options) in list(MODELS.items())[: 2 if scale.is_rehearsal else None]:
        print(f"exporting a tiny model: {name}", flush=True)
        model_type, config = FAMILIES[family]
        config = {"dtype": torch.bfloat16} | config | _SIZES | changes
        checkpoint = save_tiny_model(scratch / name, model_type, **config)
        artifact = kvpass.export_model(checkpoint, folder / name, target="cuda", **options)
        if warnings := read_manifest(artifact).warnings:
            sys.exit(f"{name} might fail on a card that works: {warnings[0]}")
        Verifier(artifact, None, None, 48 if scale.is_rehearsal else _TOKENS, False).save_reference()
