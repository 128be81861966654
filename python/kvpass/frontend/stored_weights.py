"""A loaded model's tensors by key, in the type that `--weights` asks for."""

from typing import Any

import torch

from kvpass.errors import KVPassError
from kvpass.frontend.hf_model import FLOAT_TYPES
from kvpass.quantisation.config import AT_EXPORT
from kvpass.quantisation.fitting import quantise
from kvpass.quantisation.projections import text_projections
from kvpass.quantisation.tensor import QuantisedTensor

_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    if isinstance(tensor, QuantisedTensor):
        return (tensor.planes,)
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class StoredWeights:
    def __init__(self, model: Any, weights: str) -> None:
        self._tensors = model.state_dict()
        self._matrix_dtype = FLOAT_TYPES.get(weights)
        first_keys: dict[tuple[Any, ...], str] = {}
        self._canonical = {
            key: first_keys.setdefault(_identity(tensor), key) for key, tensor in self._tensors.items()
        }
        if weights not in AT_EXPORT:
            return
        tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        # Routers stay as they are: rounding would change their choices.
        projections = (each for each in text_projections(model) if not each.is_router)
        chosen = {_identity(each.weight): (weights, each.is_transposed) for each in projections}
        chosen |= {_identity(table.weight): ("int8", False) for table in tables}
        made = {}
        for identity, (name, is_transposed) in chosen.items():
            if (key := first_keys.get(identity)) and not isinstance(
                tensor := self._tensors[key], QuantisedTensor
            ):
                quantised = quantise(key, tensor.mT if is_transposed else tensor, AT_EXPORT[name])
                made[key] = quantised.mT if is_transposed else quantised
        self._tensors = {key: made.get(self._canonical[key], each) for key, each in self._tensors.items()}

    def canonical_key(self, key: str) -> str | None:
        """One key for all the names of a tied weight; None for a tensor that is not saved."""
        return self._canonical.get(key)

    def _dtype(self, key: str) -> torch.dtype:
        tensor = self._tensors[key]
        if tensor.dim() < 2 or not tensor.is_floating_point():
            return tensor.dtype
        return self._matrix_dtype or tensor.dtype

    def description(self, key: str) -> dict[str, str]:
        """The attributes of its `kvpass.parameter`."""
        if isinstance(tensor := self._tensors[key], QuantisedTensor):
            return {"stored": tensor.scheme.codes, "grouping": tensor.scheme.grouping}
        return {"stored": _NAMES[dtype]} if (dtype := self._dtype(key)) in _NAMES else {}

    def read(self, key: str) -> torch.Tensor:
        if isinstance(original := self._tensors[key], QuantisedTensor):
            return original.float()
        tensor = original.to(self._dtype(key))
        if tensor.dtype != original.dtype and not tensor.isfinite().all():
            raise KVPassError(
                f"{key} has values too large for {_NAMES[tensor.dtype]}; use --weights checkpoint"
            )
        return tensor
