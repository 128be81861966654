"""Merges a LoRA adapter into a loaded model, with peft, in f32."""

import dataclasses
import mmap
import tempfile
import warnings
from collections import Counter
from typing import Any

import torch

from kvpass.artifact.folder import writing_to
from kvpass.artifact.user_cache import cache_folder
from kvpass.errors import KVPassError
from kvpass.frontend.checkpoint import ModelFiles, read_side_file
from kvpass.frontend.hf_model import refusing
from kvpass.planning.adapter_config import ADAPTER_CONFIG

_BLOCK_ELEMENTS = 2**22
_TOLERANCE = 1e-3  # of the logits' range; merging only changes the order of sums


def _widen_on_disk(model: Any) -> None:
    """In f32, a large model would not fit in memory, and in 16 bits a merge would round the adapter away."""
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


def _untie_adapted(tuned: Any) -> None:
    """An adapter on the output head leaves a tied embedding as it is, and the other way round."""
    uses = Counter(each.data_ptr() for _, each in tuned.named_parameters(remove_duplicate=False))
    for layer in (each.get_base_layer() for each in tuned.modules() if hasattr(each, "get_base_layer")):
        if isinstance(weight := getattr(layer, "weight", None), torch.Tensor) and uses[weight.data_ptr()] > 1:
            layer.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)


def merge_adapter(model: Any, adapter: ModelFiles) -> Any:
    import peft  # here, as it would add a second to every export

    _widen_on_disk(model)
    ids = torch.linspace(0, len(model.get_input_embeddings().weight) - 1, 8).long()[None]
    with (
        refusing(f"cannot merge the adapter {adapter.name}"),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        tuned = peft.PeftModel.from_pretrained(
            model,
            adapter.folder,
            config=_config_of(adapter),
            torch_device="cpu",
            strict_adapter_check="error",
        )
        expected = tuned(input_ids=ids, use_cache=False).logits
        _untie_adapted(tuned)
        merged = tuned.merge_and_unload()
        error = (merged(input_ids=ids, use_cache=False).logits - expected).abs().max()
    if not error <= _TOLERANCE * (expected.max() - expected.min()):
        raise KVPassError(
            f"the adapter {adapter.name} cannot be merged exactly: a logit would change by {error:.2g}"
        )
    return merged.eval()
