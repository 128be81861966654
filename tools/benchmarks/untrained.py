"""A checkpoint that costs as much to run as a real one, and predicts nothing."""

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
