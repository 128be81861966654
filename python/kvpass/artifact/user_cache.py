"""The user's cache of artifacts, where an export goes when no folder is given."""

import glob
import os
import shutil
from contextlib import suppress
from pathlib import Path

from kvpass.artifact.manifest import IR_FILES, MANIFEST_FILE, MODULE_FILE, WEIGHTS_FILE, is_artifact
from kvpass.artifact.replacement import is_unfinished, remove_abandoned, write_lock

_DIGITS = 16


def cache_folder() -> Path:
    base = os.environ.get("KVPASS_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kvpass"
    return Path(base).expanduser()


def default_folder(model_name: str, digest: str) -> Path:
    return cache_folder() / f"{Path(model_name).name[:48]}-{digest[:_DIGITS]}"


def folders_of(model_name: str) -> list[Path]:
    """Those of any model of this name."""
    return sorted(
        cache_folder().glob(glob.escape(default_folder(model_name, "").name) + "[0-9a-f]" * _DIGITS)
    )


def _holds_kvpass_files(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()}
    of_ir = {*IR_FILES.values(), WEIGHTS_FILE} if names & {*IR_FILES.values()} else set()
    return (
        is_artifact(folder)
        or {MANIFEST_FILE, MODULE_FILE} <= names  # with a damaged manifest
        or all(is_unfinished(Path(name)) or name in of_ir for name in names)
    )


def cached_folders() -> list[Path]:
    """The cache may be any folder, so only what has both our kind of name and our files counts."""
    found = []
    for path in sorted(cache_folder().glob("*-" + "[0-9a-f]" * _DIGITS)):
        with suppress(OSError):  # it is a file, or it has just gone
            if not path.is_symlink() and _holds_kvpass_files(path):
                found.append(path)
    return found


def remove_leftovers() -> None:
    """Of exports that were killed, which may never be repeated."""
    for folder in cached_folders():
        with suppress(OSError):
            if any(map(is_unfinished, folder.iterdir())):
                with write_lock(folder):
                    remove_abandoned(folder)
                    folder.rmdir()  # if that was all


def remove_cached(folder: Path) -> bool:
    """False if an export is at work there."""
    with write_lock(folder):
        remove_abandoned(folder)
        if any(map(is_unfinished, folder.iterdir())):
            return False
        # The manifest goes last, so that what an interrupted removal leaves is still recognised as ours.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        folder.rmdir()
        return True
