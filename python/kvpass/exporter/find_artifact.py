"""MODEL|DIR: what names something to run."""

import inspect
import os
from pathlib import Path
from typing import Any

import kvpass
from kvpass.artifact.manifest import MANIFEST_FILE
from kvpass.artifact.replacement import has_ready_files
from kvpass.errors import KVPassError
from kvpass.paths import file_path


def find_artifact(model: str | os.PathLike[str], **keywords: Any) -> Path:
    """An artifact as it is, or a model's export, which is made on first use."""
    if unknown := sorted(
        key for key in keywords if key not in inspect.signature(kvpass.export_model).parameters
    ):
        raise KVPassError(f"{unknown[0]} is not an option of kvpass's export; see kvpass export --help")
    folder = file_path(model, "the model")
    is_compiled = (folder / MANIFEST_FILE).exists() or has_ready_files(folder)
    if not is_compiled or (folder / "config.json").exists():
        return kvpass.export_model(model, **keywords)
    if keywords:
        flag = "--" + next(iter(keywords)).replace("_", "-")
        raise KVPassError(f"{folder} is already compiled, so {flag} cannot apply; give the model instead")
    return folder
