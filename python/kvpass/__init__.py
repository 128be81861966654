"""Compiles Hugging Face language models to IREE, with a KV cache sized for each device.

The names in `__all__` are the public interface, with those of `kvpass.hf` and `kvpass.rewrite`.
Other submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvpass.errors import KVPassError

if TYPE_CHECKING:
    from kvpass.exporter.export_model import export_model
    from kvpass.planning.plan_model import plan
    from kvpass.runtime.model import load

__all__ = ["KVPassError", "export_model", "load", "plan"]

# Imported on first use, so that running an artifact never pays for torch or the compiler.
_HOMES = {
    "export_model": "kvpass.exporter.export_model",
    "load": "kvpass.runtime.model",
    "plan": "kvpass.planning.plan_model",
}


def __getattr__(name: str) -> Any:
    if name == "hf":
        return import_module("kvpass.hf")
    if name not in _HOMES:
        raise AttributeError(f"module 'kvpass' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
