"""The SHA-256 of a checkpoint's files, without rereading those hashed before."""

import hashlib
import re
import time
from collections.abc import Mapping
from pathlib import Path

from kvpass.errors import KVPassError

# The resolution of timestamps: the kernel's tick, or on some file systems whole seconds.
_FINE_STEP_NS, _COARSE_STEP_NS = 2 * 10**7, 2 * 10**9


def _state(path: Path) -> str:
    """Any change to the file changes this: no program can set its ctime."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _name_in_hub_cache(path: Path) -> str | None:
    """The hub's cache names a large file by its SHA-256, and links to it once it is whole.

    That name may be a link too, into a store that all repositories share.
    """
    if not path.is_symlink():
        return None
    blob = path.readlink()
    is_blob = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    return blob.name if is_blob and path.stat().st_mtime_ns <= path.lstat().st_mtime_ns else None


def _wait_for_next_tick(path: Path) -> None:
    """Within the tick of its last change, a file could change again and keep its timestamps."""
    changed = path.stat().st_ctime_ns
    step = _FINE_STEP_NS if changed % 10**7 else _COARSE_STEP_NS
    time.sleep(min(max(changed + step - time.time_ns(), 0), step) / 1e9)


class Digests:
    """`known` has digests by their files' states, as `of_weights` had them in an earlier export."""

    def __init__(self, known: Mapping[str, str] | None = None) -> None:
        self._known, self._states = dict(known or {}), dict[Path, str]()
        self.of_weights: dict[str, str] = {}

    def of(self, path: Path, *, is_weights: bool = False) -> str:
        try:
            self._states[path] = state = _state(path)
            if name := _name_in_hub_cache(path):
                return name
            if not (digest := self._known.get(state)):
                if is_weights:
                    _wait_for_next_tick(path)
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise KVPassError(f"cannot read {path}: {error.strerror}") from error
        if is_weights:
            self.of_weights[state] = digest
        return digest

    def check_unchanged(self) -> None:
        """Otherwise an export would be stored under the digest of other weights."""
        if changed := [path for path, state in self._states.items() if _state(path) != state]:
            raise KVPassError(f"{changed[0]} changed during the export; export the model again")
