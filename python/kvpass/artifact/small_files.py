"""An artifact's tokenizer, templates and settings, read at load and parsed when they are first needed."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpass.artifact.checksum import checksum_of
from kvpass.artifact.integrity import export_command
from kvpass.artifact.manifest import Manifest
from kvpass.errors import KVPassError

log = logging.getLogger(__name__)

_COMPILED = (".irpa", ".vmfb", ".mlir.gz", ".o", ".flags")


class SmallFiles:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self._manifest = folder, manifest
        self._names = [name for name in manifest.files if not name.endswith(_COMPILED)]
        self._contents: dict[str, bytes] = {}
        for name in self._names:
            with suppress(OSError):  # token ids still run, so this is refused where the file is needed
                if (folder / name).is_file():
                    self._contents[name] = (folder / name).read_bytes()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @property
    def way_out(self) -> str:
        return f"export the model again: {export_command(self.folder, self._manifest)}"

    def read(self, name: str, *, may_be_edited: bool = True) -> bytes:
        if name not in self._contents:
            raise KVPassError(f"{self.folder / name} is missing or unreadable; {self.way_out}")
        if checksum_of(self._contents[name]) != self._manifest.checksums[name]:
            if not may_be_edited:
                raise KVPassError(f"{self.folder / name} is damaged: its checksum is wrong; {self.way_out}")
            log.warning("warning: %s has changed since the export", self.folder / name)
        return self._contents[name]

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A copy, for transformers, which reads only folders."""
        with tempfile.TemporaryDirectory(prefix="kvpass-") as temporary:
            (folder := Path(temporary) / "artifact").mkdir()  # transformers caches remote code by this name
            for name in self._names:
                (folder / name).write_bytes(self.read(name))
            yield folder
