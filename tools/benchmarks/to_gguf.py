"""Writes a Llama or Qwen3-MoE checkpoint as a GGUF file: to_gguf.py FOLDER F16|BF16 OUTPUT"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE}
TYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}


def pair_neighbours(weight: np.ndarray, head_width: int) -> np.ndarray:
    """llama.cpp's Llama rotates neighbouring columns, where transformers rotates those half a head apart."""
    order = np.arange(len(weight)).reshape(-1, 2, head_width // 2).transpose(0, 2, 1)
    return weight[order.ravel()]


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    """As SmolLM2 has it."""
    values = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, added = values["model"]["vocab"], {each["content"] for each in values["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in added else gguf.TokenType.NORMAL for each in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def tensors_of(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """In llama.cpp's layout, where a layer's experts are stacked."""
    tensors = {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}
    for key in sorted(each for each in tensors if not re.search(r"\.experts\.[1-9]", each)):
        if ".experts.0." in key:
            keys = (key.replace(".experts.0.", f".experts.{at}.") for at in range(config["num_experts"]))
            yield key.replace(".experts.0.", ".experts."), np.stack([tensors.pop(each) for each in keys])
        elif config["model_type"] == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            yield key, pair_neighbours(tensors.pop(key), config["head_dim"])
        else:
            yield key, tensors.pop(key)


def main(folder: Path, kind: str, output: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    if not (architecture := ARCHITECTURES.get(config["model_type"])):
        sys.exit(f"only {' and '.join(ARCHITECTURES)} models are converted, not {config['model_type']}")
    writer = gguf.GGUFWriter(output, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    add_tokenizer(writer, folder)
    add_sizes(writer, config)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for key, tensor in tensors_of(folder, config):
        name = names.get_name(key, try_suffixes=[".weight"])
        if tensor.ndim == 1 or "ffn_gate_inp" in name:  # as llama.cpp's own converter has norms and routers
            writer.add_tensor(name, tensor.astype(np.float32))
        else:
            stored = tensor if tensor.dtype == TYPES[kind] else tensor.astype(np.float32).astype(TYPES[kind])
            writer.add_tensor(name, stored.view(np.uint16), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
