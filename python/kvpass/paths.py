"""Paths that callers give."""

import os
from pathlib import Path
from typing import Any

from kvpass.errors import KVPassError


def file_path(path: Any, what: str) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        raise KVPassError(f"{what} must be a path, not {path!r:.40}")
    try:
        text.encode()
    except UnicodeEncodeError as error:  # IREE and safetensors take no others
        raise KVPassError(f"{what} must be a path in UTF-8, not {text!a}") from error
    if any(len(part.encode()) > 255 for part in text.split("/")):
        raise KVPassError(f"{what} must be a path, and {text!r:.40} is too long for one")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
