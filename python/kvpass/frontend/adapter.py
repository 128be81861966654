"""Merges a LoRA adapter into a loaded model, with peft, in f32."""

import dataclasses
import mmap
import re
import tempfile
import warnings
from collections import Counter
from typing import Any

import torch
from safetensors import safe_open

from kvpass.artifact.folder import writing_to
from kvpass.artifact.user_cache import cache_folder
from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import ModelFiles, read_side_file
from kvpass.frontend.hf_model import refusing
from kvpass.planning.adapter_config import ADAPTER_CONFIG

_BLOCK_ELEMENTS = 2**22
_SPARE_COPY = re.compile(r"\.(modules_to_save|trainable_tokens_delta)\.")
_TOLERANCE = 1e-3  # of the logits' range; merging only changes the order of sums


def _widen_on_disk(model: Any) -> None:
    """Converts to f32 in a mapped file, to spare RAM. A 16-bit merge would round the adapter away."""
    parameters = [each for each in model.parameters() if each.is_floating_point()]
    with writing_to(folder := cache_folder()):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            for block in (
                block for each in parameters for block in each.detach().flatten().split(_BLOCK_ELEMENTS)
            ):
                file.write(block.float().numpy().data)
            file.flush()
            widened = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
    for parameter, data in zip(parameters, widened.split([each.numel() for each in parameters]), strict=True):
        parameter.data = data.view(parameter.shape)
    model.float()  # its buffers


def _config_of(adapter: ModelFiles) -> Any:
    import peft

    values = read_side_file(adapter.folder / ADAPTER_CONFIG)
    known = {each.name for each in dataclasses.fields(peft.LoraConfig)}
    if unknown := [key for key, value in values.items() if value and key not in known]:
        raise KVPassError(
            f"the adapter {adapter.name} has {unknown[0]}, which peft {peft.__version__} does not know"
        )
    return peft.LoraConfig(**{key: value for key, value in values.items() if key in known})


def _tensor_shapes(adapter: ModelFiles) -> dict[str, list[int]]:
    (path,) = adapter.weight_files
    if path.suffix != ".safetensors":
        return {key: list(each.shape) for key, each in torch.load(path, "meta", weights_only=True).items()}
    with safe_open(path, "pt") as file:
        return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118


def _vocabulary_layers(model: Any) -> list[Any]:
    return [
        each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each is not None
    ]


def _resize_vocabulary(model: Any, adapter: ModelFiles) -> None:
    """Resizes to the vocabulary that the adapter was trained with. New rows are NaN until it fills them."""
    layers, shapes = _vocabulary_layers(model), _tensor_shapes(adapter)
    old_size, new_sizes = len(layers[0].weight), set()
    for name, layer in ((name, each) for name, each in model.named_modules() if each in layers):
        own = rf"\.{re.escape(name.rpartition('.')[2])}\.(token_adapter\.|base_layer\.)*"
        rows = [shape[0] for key, shape in shapes.items() if re.search(rf"{own}(lora_B\.)?weight$", key)]
        rows += [shape[-1] for key, shape in shapes.items() if re.search(rf"{own}lora_embedding_A$", key)]
        new_sizes |= set(rows) - {len(layer.weight)}
    if len(new_sizes) == 1:  # peft refuses several, by name
        model.resize_token_embeddings(new_sizes.pop(), mean_resizing=False)
        for layer in _vocabulary_layers(model):
            for parameter in layer.parameters():
                parameter.data[old_size:] = torch.nan


def _load_adapter(model: Any, adapter: ModelFiles) -> Any:
    """peft's own strict check refuses the spare copies that it saves with a resized vocabulary."""
    import peft  # here, as it would add a second to every export

    keywords: dict[str, Any] = {
        "torch_device": "cpu",
        "strict_adapter_check": "ignore",
        "key_mapping": getattr(model, "_checkpoint_conversion_mapping", None),
    }
    tuned = peft.PeftModel.from_pretrained(model, adapter.folder, config=_config_of(adapter), **keywords)
    report = tuned.load_adapter(adapter.folder, "default", **keywords)  # again, as only this gives a report
    held = {key.replace(".default", "") for key in tuned.state_dict() if _SPARE_COPY.search(key)}
    unexpected = [key for key in report.unexpected_keys if key.replace(".default", "") not in held]
    for kind, keys in (("missing", report.missing_keys), ("unexpected", unexpected)):
        if keys:
            raise KVPassError(
                f"cannot merge the adapter {adapter.name}: {len(keys)} {kind} adapter keys, such as {keys[0]}"
            )
    return tuned


def _untie_adapted(tuned: Any) -> None:
    """An adapter on the output head leaves a tied embedding as it is, and the other way round."""
    uses = Counter(each.data_ptr() for _, each in tuned.named_parameters(remove_duplicate=False))
    for layer in (each.get_base_layer() for each in tuned.modules() if hasattr(each, "get_base_layer")):
        if isinstance(weight := getattr(layer, "weight", None), torch.Tensor) and uses[weight.data_ptr()] > 1:
            layer.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)


def merge_adapter(model: Any, adapter: ModelFiles) -> Any:
    old_size = len(model.get_input_embeddings().weight)
    with refusing(f"cannot merge the adapter {adapter.name}"):
        _resize_vocabulary(model, adapter)
    _widen_on_disk(model)
    ids = torch.linspace(0, len(model.get_input_embeddings().weight) - 1, 8).long()[None]
    with (
        refusing(f"cannot merge the adapter {adapter.name}"),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        tuned = _load_adapter(model, adapter)
        expected = tuned(input_ids=ids, use_cache=False).logits
        _untie_adapted(tuned)
        merged = tuned.merge_and_unload()
        error = (merged(input_ids=ids, use_cache=False).logits - expected).abs().max()
    if any(each.weight[old_size:].isnan().any() for each in _vocabulary_layers(merged)):
        raise KVPassError(
            f"the adapter {adapter.name} adds tokens, but lacks their rows of the embedding or the output "
            "head; save it with save_embedding_layers=True"
        )
    if not error <= _TOLERANCE * (expected.max() - expected.min()):
        raise KVPassError(
            f"the adapter {adapter.name} cannot be merged exactly: a logit would change by {error:.2g}"
        )
    return merged.eval()
