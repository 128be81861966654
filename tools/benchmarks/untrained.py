"""Checkpoints that cost as much to run as real ones, and predict nothing."""

from pathlib import Path


def untrained(model: str, parent: Path) -> Path:
    folder = parent / "checkpoints" / f"{Path(model).name}-untrained"
    if not (folder / "model.safetensors").exists():
        import transformers

        transformers.set_seed(0)
        config = transformers.AutoConfig.from_pretrained(model)
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def llama_3_8b_widths(layers: int, parent: Path) -> Path:
    folder = parent / "checkpoints" / f"wide-{layers}-layers"
    if not (folder / "config.json").exists():
        import torch
        import transformers
        from safetensors.torch import save_file

        widths = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
        config = transformers.LlamaConfig(num_hidden_layers=layers, dtype="bfloat16", **widths, **heads)
        with torch.device("meta"):
            shapes = {
                key: each.shape for key, each in transformers.LlamaForCausalLM(config).state_dict().items()
            }
        # Windows on one run of noise: drawing billions of numbers would take minutes.
        noise = (
            torch.randn(2**24 + 1, generator=torch.Generator().manual_seed(0)).div(64).bfloat16().repeat(33)
        )
        tensors = {
            key: noise[7919 * at :][: shape.numel()].view(shape) + (len(shape) == 1)
            for at, (key, shape) in enumerate(shapes.items())
        }
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config.save_pretrained(folder)
    return folder
