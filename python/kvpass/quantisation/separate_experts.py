"""Stacks experts that were saved one by one, for the models in which transformers expects them stacked.

Quantisers take only `Linear` modules, so they rebuild a mixture with some for each expert, and save that.
"""

import re
from collections import defaultdict
from typing import Any

import torch

from kvpass.errors import KVPassError
from kvpass.quantisation.projections import is_transposed
from kvpass.quantisation.saved_names import SavedNames
from kvpass.quantisation.tensor import QuantisedTensor

_EXPERT = re.compile(r"(?P<mixture>.*?\.experts)(?P<inner>\.experts)?\.\d+\.down_proj\.weight")


def unlike_parts(key: str) -> KVPassError:
    return KVPassError(
        f"{key} cannot stay packed: its parts, such as a layer's experts, are not all quantised to one type; "
        "export the original model with --weights int4"
    )


def _stacks(tensors: dict[str, torch.Tensor], halves: list[list[str]]) -> list[torch.Tensor]:
    keys = [key for half in halves for key in half]
    if missing := [key for key in keys if key not in tensors]:
        raise KVPassError(f"the checkpoint lacks {missing[0]}")
    parts = (tensors[key] for key in keys)
    if len({each.scheme.codes if isinstance(each, QuantisedTensor) else None for each in parts}) > 1:
        raise unlike_parts(f"the stack of {keys[0]}")
    return [torch.stack([tensors.pop(key) for key in half]) for half in halves]


def _stack_mixture(tensors: dict[str, torch.Tensor], saved: str, count: int, module: Any) -> dict[str, Any]:
    stacked = {}
    for part, suffix in (("weight", ""), ("bias", "_bias")):
        for name in ("gate_up_proj", "up_proj", "down_proj"):
            if getattr(module, name + suffix, None) is None:
                continue
            sources = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            halves = _stacks(
                tensors, [[f"{saved}.{at}.{each}.{part}" for at in range(count)] for each in sources]
            )
            are_apart = getattr(module, "is_concatenated", True)
            whole = torch.cat(halves, 1) if are_apart else torch.stack(halves, 2).flatten(1, 2)
            stacked[name + suffix] = whole.mT if part == "weight" and is_transposed(module) else whole
    return stacked


def stack_separate_experts(tensors: dict[str, torch.Tensor], names: SavedNames) -> None:
    mixtures = defaultdict(list)
    for found in filter(None, map(_EXPERT.fullmatch, tensors)):
        mixtures[found["mixture"], found["inner"] or ""].append(found[0])
    for (mixture, inner), keys in mixtures.items():
        if names.parameter(keys[0]) is None and (module := names.module(f"{mixture}.down_proj")) is not None:
            stacked = _stack_mixture(tensors, mixture + inner, len(keys), module)
            tensors |= {f"{mixture}.{name}": each for name, each in stacked.items()}
