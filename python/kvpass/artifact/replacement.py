"""Replaces some of a folder's files atomically for its readers, even if the writer dies midway.

The new files are made in a scratch folder inside it, and one rename marks them as ready. Whoever finds
ready files, writer or reader, moves them into place before doing anything else.

A lock shows that a scratch folder's writer is alive, but not across NFS. So the folder's name has its host.
"""

import fcntl
import os
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

_SCRATCH = ".kvpass-partial-"
_READY = ".kvpass-ready"
# The ready folder's subfolders, in order: an empty file for each one to delete; the new files; their index.
_STEPS = ("obsolete", "new", "last")
_HOST_MARK = "@"  # before the host, in a scratch folder's name and in that of an empty file in it
# How long another host's work may stand still before it counts as abandoned.
_SECONDS_TO_WRITE, _SECONDS_TO_FINISH = 24 * 3600, 90


@cache
def _this_host() -> str:
    """The kernel's boot id, as locks belong to it. Containers share locks, and hostnames may repeat."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _is_another_hosts(path: Path) -> bool:
    return path.name.partition(_HOST_MARK)[2] not in ("", _this_host())


def _is_stale(scratch: Path) -> bool:
    latest = max(path.lstat().st_mtime for path in (scratch, *scratch.rglob("*")))
    return time.time() - latest > _SECONDS_TO_WRITE


def is_unfinished(path: Path) -> bool:
    return path.name.startswith(_SCRATCH) or path.name == _READY


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """The system releases the lock when its process dies."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, mode)
        except BlockingIOError:
            raise
        except OSError:  # a file system without locks: go on, but never take work for abandoned
            if mode & fcntl.LOCK_NB:
                raise
        yield
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def has_ready_files(folder: Path) -> bool:
    return os.path.lexists(folder / _READY)


def _finish(folder: Path) -> None:
    """Moves any ready files into place. Each step is idempotent, so this too may be killed."""
    ready, deadline = folder / _READY, time.monotonic() + _SECONDS_TO_FINISH
    # Two hosts that took the same steps could delete each other's new files as obsolete.
    with suppress(FileNotFoundError):
        while any(map(_is_another_hosts, ready.glob(f"{_HOST_MARK}*"))) and time.monotonic() < deadline:
            time.sleep(0.05)
    if not has_ready_files(folder):
        return
    if any(path.is_symlink() for path in (ready, *(ready / step for step in _STEPS))):
        raise OSError(f"{ready} links to another folder")
    for step in _STEPS:
        for path in sorted((ready / step).glob("*")):
            if step == "obsolete":
                (folder / path.name).unlink(missing_ok=True)
                path.unlink()
            else:
                path.replace(folder / path.name)
    with suppress(FileNotFoundError):  # once the host's mark is gone, a host that waited removes it too
        shutil.rmtree(ready)


@contextmanager
def write_lock(folder: Path) -> Iterator[None]:
    """Waits for readers and other writers, and keeps them out."""
    with _locked(folder, fcntl.LOCK_EX):
        _finish(folder)
        yield


@contextmanager
def read_lock(folder: Path) -> Iterator[None]:
    """Keeps writers out. These blocks may be nested."""
    while True:
        with _locked(folder, fcntl.LOCK_SH):
            if not has_ready_files(folder):
                yield
                return
        with write_lock(folder):
            pass


def remove_abandoned(folder: Path) -> None:
    """Removes the scratch folders of processes that have died. Call it with the folder locked."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        with suppress(OSError), _locked(scratch, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if not _is_another_hosts(scratch) or _is_stale(scratch):
                shutil.rmtree(scratch)


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty folder for new files, which is removed afterwards."""
    mark = _HOST_MARK + _this_host()
    with ExitStack() as stack:
        with _locked(folder, fcntl.LOCK_EX):  # not `write_lock`: in /tmp, ready files may be anyone's
            remove_abandoned(folder)
            scratch = Path(tempfile.mkdtemp(mark, _SCRATCH, folder))
            stack.enter_context(_locked(scratch, fcntl.LOCK_SH))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        (scratch / mark).touch()
        for step in _STEPS:
            (scratch / step).mkdir()
        yield scratch / "new"


def replace_files(new: Path, obsolete: set[str], index: str) -> None:
    """Needs the folder's `write_lock`. The old `index` is deleted first, and the new one comes last."""
    scratch, folder = new.parent, new.parent.parent
    for name in obsolete | {index}:
        (scratch / "obsolete" / name).touch()
    for path in new.iterdir():
        _flush(path)
    (new / index).replace(scratch / "last" / index)
    scratch.replace(folder / _READY)
    _finish(folder)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a single file, which takes the place of `path` if the block succeeds."""
    path = path.resolve()
    with scratch_in(path.parent) as new:
        yield new / path.name
        _flush(new / path.name)
        (new / path.name).replace(path)
