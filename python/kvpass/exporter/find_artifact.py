"""MODEL|DIR: what names something to run."""

import inspect
import os
from pathlib import Path
from typing import Any

import kvpass
from kvpass.artifact.manifest import MANIFEST_FILE, read_manifest
from kvpass.artifact.replacement import has_ready_files
from kvpass.errors import KVPassError
from kvpass.paths import file_path
from kvpass.planning.placement import Placement


def needs_export(model: str | os.PathLike[str]) -> bool:
    folder = file_path(model, "the model")
    is_compiled = (folder / MANIFEST_FILE).exists() or has_ready_files(folder)
    return not is_compiled or (folder / "config.json").exists()


def find_artifact(model: str | os.PathLike[str], **keywords: Any) -> Path:
    """An artifact as it is, or a model's export, which is made on first use."""
    if unknown := sorted(
        key for key in keywords if key not in inspect.signature(kvpass.export_model).parameters
    ):
        raise KVPassError(f"{unknown[0]} is not an option of kvpass's export; see kvpass export --help")
    folder = file_path(model, "the model")
    if needs_export(folder):
        return kvpass.export_model(model, **keywords)
    if keywords:
        flag = "--" + next(iter(keywords)).replace("_", "-")
        raise KVPassError(f"{folder} is already compiled, so {flag} cannot apply; give the model instead")
    return folder


def find_artifact_for(model: str | os.PathLike[str], context: int | None, **keywords: Any) -> Path:
    """One export serves every context, unless the model's trace depends on it."""
    if context is None or not needs_export(model):
        return find_artifact(model, **keywords)
    Placement(context=context)  # refuses a bad one before any export
    try:
        folder = find_artifact(model, **keywords)
    except KVPassError:
        from kvpass.planning.plan import DEFAULT_CONTEXT  # here, as it would delay every first token

        if context >= DEFAULT_CONTEXT:  # a shorter one may be exported where the default is refused
            raise
    else:
        interface = read_manifest(folder).interface
        if min(context, interface.rope_switch or context) <= interface.longest_context:
            return folder
    return find_artifact(model, context=context, **keywords)
