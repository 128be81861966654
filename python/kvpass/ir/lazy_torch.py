"""torch, imported at its first use. That takes seconds, and most passes never evaluate anything."""

import sys
import time
from importlib import import_module
from typing import TYPE_CHECKING, Any


class _LazyTorch:
    import_seconds = 0.0

    def __getattr__(self, name: str) -> Any:
        if "torch" not in sys.modules:
            start = time.perf_counter()
            import_module("torch")
            _LazyTorch.import_seconds = time.perf_counter() - start
        return getattr(import_module("torch"), name)


def import_seconds() -> float:
    """How long the import took; 0 unless it has happened here."""
    return _LazyTorch.import_seconds


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()

__all__ = ["import_seconds", "torch"]
