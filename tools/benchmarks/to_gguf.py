"""Writes a Llama checkpoint as an F16 GGUF file: to_gguf.py FOLDER OUTPUT"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file


def pair_neighbours(weight: np.ndarray, head_width: int) -> np.ndarray:
    """llama.cpp rotates neighbouring columns, where transformers rotates those half a head apart."""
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


def main(folder: Path, output: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    head_width = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    add_tokenizer(writer, folder)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_width)
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for path in sorted(folder.glob("*.safetensors")):
        for key, tensor in load_file(path).items():
            if key.endswith(("q_proj.weight", "k_proj.weight")):
                tensor = pair_neighbours(tensor, head_width)
            stored = tensor.astype(np.float32).astype(np.float16 if tensor.ndim > 1 else np.float32)
            writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
