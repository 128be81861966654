"""Puts a finished artifact in place, so that a failed export leaves the old one as it was."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpass.artifact.manifest import IR_FILES, MANIFEST_FILE, check_files, is_artifact, read_manifest
from kvpass.errors import KVPassError


def default_folder(model_name: str, digest: str) -> Path:
    """Where an export goes when no folder is given."""
    base = os.environ.get("KVPASS_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kvpass"
    return Path(base).expanduser() / f"{Path(model_name).name}-{digest[:16]}"


def holds_export(folder: Path, digest: str) -> bool:
    try:
        manifest = read_manifest(folder)
        check_files(folder, manifest, list(manifest.files))
    except KVPassError:
        return False
    return manifest.hash == digest


def check_replaceable(folder: Path) -> None:
    if not folder.exists() or is_artifact(folder):
        return
    if not folder.is_dir() or not {path.name for path in folder.iterdir()} <= set(IR_FILES.values()):
        raise KVPassError(f"{folder} exists and is not a kvpass artifact; give a new or empty folder")


def _keep_other_files(old: Path, new: Path) -> None:
    """What a user put beside an artifact outlives it."""
    own = {MANIFEST_FILE}
    with suppress(KVPassError):
        own |= set(read_manifest(old).files)
    for path in old.iterdir():
        if path.name not in own and not (new / path.name).exists():
            path.rename(new / path.name)


@contextmanager
def _scratch_beside(folder: Path) -> Iterator[Path]:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise KVPassError(f"cannot write {folder}: {error.strerror or error}") from error


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A new folder that takes the place of `folder` if the block succeeds."""
    folder = folder.resolve()
    with _scratch_beside(folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        yield new
        check_replaceable(folder)
        try:
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            elif old.exists():
                _keep_other_files(old, folder)


def write_whole(path: Path, text: str) -> None:
    if path.is_char_device() or path.is_fifo():  # /dev/null must be written to, not replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    with _scratch_beside(path) as scratch:
        (scratch / path.name).write_text(text, encoding="utf-8")
        (scratch / path.name).replace(path)
