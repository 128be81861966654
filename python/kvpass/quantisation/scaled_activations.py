"""AutoAWQ's `act.scales`: the scales that it could not fold into a weight divide an activation's output."""

from collections.abc import Mapping
from typing import Any

import torch

from kvpass.errors import KVPassError

_NAME = "scales"


def _divide(module: Any, arguments: Any, result: torch.Tensor) -> torch.Tensor:
    return result / getattr(module, _NAME)


def take_activation_scales(tensors: dict[str, torch.Tensor], skeleton: Any) -> dict[str, torch.Tensor]:
    """Removes them from `tensors`, and gives them by their module's name."""
    modules, found = dict(skeleton.named_modules()), {}
    for key in [key for key in tensors if key.endswith(f".{_NAME}")]:
        name = key.removesuffix(f".{_NAME}")
        name = name if name in modules else f"{skeleton.base_model_prefix}.{name}"
        if name in modules and not any(modules[name].children()) and not list(modules[name].parameters()):
            found[name] = scales = tensors.pop(key).flatten()
            if not (scales.isfinite().all() and scales.all()):
                raise KVPassError(f"{key} is damaged: a scale is 0, or not a finite number")
    return found


def scale_activations(model: Any, scales: Mapping[str, torch.Tensor], dtype: torch.dtype) -> None:
    for name, each in scales.items():
        module = model.get_submodule(name)
        module.register_parameter(_NAME, torch.nn.Parameter(each.to(dtype), requires_grad=False))
        module.register_forward_hook(_divide)
        module.kvpass_is_scaled = True


def scale_activations_like(model: Any, loaded: Any) -> None:
    scaled = {name: each for name, each in loaded.named_modules() if hasattr(each, "kvpass_is_scaled")}
    scale_activations(model, {name: getattr(each, _NAME).data for name, each in scaled.items()}, model.dtype)
