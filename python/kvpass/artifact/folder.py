"""Puts a finished artifact in place, so that a failed export leaves the old one as it was."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpass.artifact.manifest import (
    IR_FILES,
    MANIFEST_FILE,
    check_files,
    is_artifact,
    listed_files,
    read_manifest,
    unfinished_manifest,
)
from kvpass.errors import KVPassError

_SCRATCH = ".kvpass-partial-"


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


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KVPassError(f"cannot write {folder}: {error.strerror or error}") from error


def check_replaceable(folder: Path) -> None:
    with _writing(folder):
        if not folder.exists() or is_artifact(folder):
            return
        if not folder.is_dir() or any(
            path.name not in IR_FILES.values() and not path.name.startswith(_SCRATCH)
            for path in folder.iterdir()
        ):
            raise KVPassError(f"{folder} exists and is not a kvpass artifact; give a new or empty folder")


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    with _writing(folder):
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
                yield Path(scratch)
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def _install(new: Path, folder: Path) -> None:
    """Only kvpass's own files are touched. While they are mixed, the manifest is one that loading refuses."""
    check_replaceable(folder)
    old, names = listed_files(folder), {path.name for path in new.iterdir()} - {MANIFEST_FILE}
    if clashes := sorted(name for name in names - old if (folder / name).exists()):
        raise KVPassError(
            f"{folder / clashes[0]} is not kvpass's file, and the artifact needs its name; move it"
        )
    write_whole(folder / MANIFEST_FILE, unfinished_manifest(old | names))
    for name in old - names:
        (folder / name).unlink(missing_ok=True)
    for name in [*names, MANIFEST_FILE]:
        (new / name).replace(folder / name)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder whose files become the artifact in `folder` if the block succeeds."""
    with _scratch_in(folder) as new:
        yield new
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # two exports take turns
            _install(new, folder)
        finally:
            os.close(lock)


def write_whole(path: Path, text: str) -> None:
    if path.is_char_device() or path.is_fifo():  # /dev/null must be written to, not replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    with _scratch_in(path.parent) as scratch:
        (scratch / path.name).write_text(text, encoding="utf-8")
        (scratch / path.name).replace(path)
