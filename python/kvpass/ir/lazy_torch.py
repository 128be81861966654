"""torch, imported at its first use. That takes seconds, and most passes never evaluate anything."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch"), name)


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()

__all__ = ["torch"]
