"""Puts a finished artifact in place, so that a folder holds the old one or the whole new one."""

import logging
import shutil
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvpass.artifact.integrity import is_intact
from kvpass.artifact.manifest import (
    IR_FILES,
    IR_WEIGHTS_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    is_artifact,
    listed_files,
    read_manifest,
    reading,
)
from kvpass.artifact.replacement import is_unfinished, replace_files, replacing, scratch_in, write_lock
from kvpass.errors import KVPassError

log = logging.getLogger(__name__)

_NO_ROOM = 2**20  # bytes


def intact_export(folder: Path, digest: str) -> Manifest | None:
    """The folder's manifest, if that is of this export and its files are whole."""
    with suppress(KVPassError), reading(folder) as manifest:
        if manifest.hash == digest and all(is_intact(folder, manifest, name) for name in manifest.files):
            return manifest
    return None


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KVPassError(f"cannot write {path}: {error.strerror or error}") from error


def _holds_ir(folder: Path) -> bool:
    """Whether it is the folder of an export that stopped early, and holds no artifact, whole or damaged."""
    return not (folder / MANIFEST_FILE).exists() and any(
        (folder / name).is_file() for name in IR_FILES.values()
    )


def _check_contents(folder: Path) -> None:
    if not is_artifact(folder) and not _holds_ir(folder) and not all(map(is_unfinished, folder.iterdir())):
        raise KVPassError(f"{folder} exists and is not a kvpass artifact; give a new or empty folder")


def check_replaceable(folder: Path) -> None:
    with writing_to(folder):
        if folder.exists() and not folder.is_dir():
            raise KVPassError(f"{folder} exists and is not a kvpass artifact; give a new or empty folder")
        with suppress(FileNotFoundError), write_lock(folder):
            _check_contents(folder)


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """Makes the folder if need be, and removes it again if it stays empty."""

    def remove_if_empty() -> None:
        with suppress(OSError):
            folder.rmdir()

    with writing_to(folder), ExitStack() as stack:
        if not folder.exists():
            stack.callback(remove_if_empty)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            new = stack.enter_context(scratch_in(folder))
        except FileNotFoundError:  # another export has just removed it
            folder.mkdir(parents=True, exist_ok=True)
            new = stack.enter_context(scratch_in(folder))
        try:
            yield new
        except Exception as error:  # each library reports a full disk in its own way, or as something else
            if shutil.disk_usage(new).free < _NO_ROOM or "No space left" in str(error):
                traceback.clear_frames(error.__traceback__)  # or IREE's bindings list its objects at exit
                raise KVPassError(f"cannot write {folder}: the disk is full") from error
            raise


def _install(new: Path, folder: Path) -> None:
    """Only kvpass's own files are touched."""
    _check_contents(folder)
    for path in filter(Path.is_dir, list(new.iterdir())):  # a tokenizer's further templates, for tools
        shutil.rmtree(path)
    old, names = listed_files(folder), {path.name for path in new.iterdir()} - {MANIFEST_FILE}
    old |= {WEIGHTS_FILE} if _holds_ir(folder) else set()
    if clashes := sorted(
        name for name in names if (folder / name).is_dir() or (name not in old and (folder / name).exists())
    ):
        raise KVPassError(
            f"{folder / clashes[0]} is not kvpass's file, and the artifact needs its name; move it"
        )
    replace_files(new, {name for name in old - names if (folder / name).is_file()}, MANIFEST_FILE)


@contextmanager
def writing_artifact(folder: Path) -> Iterator[Path]:
    """An empty folder whose files become the artifact in `folder` if the block succeeds."""
    with _scratch_in(folder) as new:
        yield new
        with write_lock(folder):
            _install(new, folder)


@contextmanager
def writing_ir(folder: Path, compile_to: str) -> Iterator[tuple[Path, Path]]:
    """Where to write IR and its weights, which are put in `folder` together if the block succeeds."""
    with _scratch_in(folder) as new:
        yield new / IR_FILES[compile_to], new / WEIGHTS_FILE
        with write_lock(folder):
            _check_contents(folder)
            if is_artifact(folder):
                (new / WEIGHTS_FILE).rename(new / IR_WEIGHTS_FILE)
                log.warning(
                    "%s is the artifact's, so the IR's weights are %s", folder / WEIGHTS_FILE, IR_WEIGHTS_FILE
                )
            if clashes := [path.name for path in new.iterdir() if (folder / path.name).is_dir()]:
                raise KVPassError(
                    f"{folder / clashes[0]} is a folder, and the export needs its name; move it"
                )
            replace_files(new, set(), IR_FILES[compile_to])


def replace_manifest(folder: Path, old: Manifest, new: Manifest) -> None:
    """Unless another export has taken the folder meanwhile."""
    with writing_to(folder), scratch_in(folder) as scratch:
        before = (folder / MANIFEST_FILE).read_bytes()
        if read_manifest(folder) == old:
            new.write(scratch)
            with write_lock(folder):
                if (folder / MANIFEST_FILE).read_bytes() == before:
                    replace_files(scratch, set(), MANIFEST_FILE)


def write_whole(path: Path, text: str) -> None:
    with writing_to(path):
        if path.is_char_device() or path.is_fifo():  # /dev/null must be written to, not replaced
            path.write_text(text, encoding="utf-8")
            return
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as new:
            new.write_text(text, encoding="utf-8")
