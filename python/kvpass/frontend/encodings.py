"""Re-encodes config files that have a BOM or are UTF-16, which transformers rejects or silently skips."""

import json
import tempfile
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from kvpass.artifact.replacement import scratch_in


def _encoding(path: Path) -> str:
    if path.suffix not in (".json", ".jinja") or not path.is_file():
        return "utf-8"
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def in_plain_utf8(folder: Path, owner: object, without: Collection[str] = ()) -> Path:
    """The folder itself, or links to its files beside plain copies, which last as long as `owner`."""
    encodings = {path: _encoding(path) for path in folder.iterdir() if path.name not in without}
    if set(encodings.values()) == {"utf-8"} and not any((folder / name).exists() for name in without):
        return folder
    stack = ExitStack()
    weakref.finalize(owner, stack.close)
    # transformers files a model's own code under its folder's name.
    view = stack.enter_context(scratch_in(Path(tempfile.gettempdir()))) / folder.resolve().name
    view.mkdir()
    for path, encoding in encodings.items():
        if encoding == "utf-8":
            (view / path.name).symlink_to(path.absolute())
        else:
            (view / path.name).write_bytes(path.read_bytes().decode(encoding).encode())
    return view
