"""IREE's native runtime, without the `iree.runtime` package: its import of ml_dtypes takes a second."""

import os
from importlib import import_module

from iree._runtime.libs import _runtime as rt

if os.environ.get("IREE_PY_RUNTIME_FLAGS"):
    import_module("iree.runtime")  # which applies them

__all__ = ["rt"]
