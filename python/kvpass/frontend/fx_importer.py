"""torch-mlir's importer without ml_dtypes, which takes a second to import and serves only rare literals."""

import sys
from importlib import import_module
from types import ModuleType

import torch

_NAME = "torch_mlir.extras.fx_importer"


def _import_without_ml_dtypes() -> ModuleType:
    if _NAME in sys.modules or "ml_dtypes" in sys.modules:
        return import_module(_NAME)
    sys.modules["ml_dtypes"] = None  # type: ignore[assignment]
    try:
        module = import_module(_NAME)
    finally:
        del sys.modules["ml_dtypes"]
    # Whoever else imports it gets a whole one.
    del sys.modules[_NAME], sys.modules["torch_mlir.extras"].fx_importer
    return module


fx_importer = _import_without_ml_dtypes()


def allow_literals_of(dtype: torch.dtype) -> None:
    if dtype not in fx_importer.TORCH_DTYPE_TO_NPY_TYPE:
        whole = import_module(_NAME)
        vars(fx_importer).update(
            ml_dtypes=whole.ml_dtypes, TORCH_DTYPE_TO_NPY_TYPE=whole.TORCH_DTYPE_TO_NPY_TYPE
        )
