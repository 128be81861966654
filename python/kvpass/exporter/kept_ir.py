"""The IR that an artifact keeps of each module, and what a user has made of it."""

import gzip
import logging
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from iree.compiler import ir

from kvpass.artifact.integrity import check_files, is_intact
from kvpass.artifact.iree_runtime import rt
from kvpass.artifact.manifest import MODULE_FILE, Manifest, source_of
from kvpass.artifact.vision import ENCODER, VISION_MODULE_FILE
from kvpass.errors import KVPassError
from kvpass.ir.diagnostics import source_line
from kvpass.ir.graph import ops_in
from kvpass.ir.symbols import symbol_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModuleSource:
    module: str  # the name of its .vmfb
    path: Path
    text: bytes
    is_edited: bool

    def parse(self) -> ir.Module:
        try:
            parsed = ir.Module.parse(self.text)
        except ir.MLIRError as error:
            first = next(iter(error.error_diagnostics), None)
            line = first and source_line(first.location)
            reason = " ".join((first.message if first else error.message).split())[:300]
            where = f"{self.path}:{line[1]}" if line else self.path
            raise KVPassError(f"this IREE does not read {where}: {reason}") from error
        needed = ENCODER if self.module == VISION_MODULE_FILE else "forward_embeddings"
        if self.is_edited and needed not in map(symbol_name, ops_in(parsed.operation)):
            raise KVPassError(
                f"{self.path} has no function @{needed}, so it is not the IR of {self.module}; edit the "
                f"artifact's {source_of(Path(self.module))}, or change IR of --compile-to with --add-pass"
            )
        return parsed

    def check_parameters(self, parsed: ir.Module, folder: Path) -> None:
        """IREE compiles any key, and would miss it only at load."""
        archive, index = (folder / self.module).with_suffix(".irpa"), rt.ParameterIndex()
        try:
            index.load(str(archive))
        except (RuntimeError, ValueError, IndexError, OSError):
            return  # a rebuild needs no weights, and a load reports them
        held = {key for key, _ in index.items()}
        for op in ops_in(parsed.operation, "util.global"):
            value = str(op.attributes["initial_value"]) if "initial_value" in op.attributes else ""
            named = re.match(r'#\w+\.parameter\.named<"[^"]*"::"([^"]*)"', value)
            if named and named[1] not in held:
                raise KVPassError(f"{self.path} needs the parameter {named[1]!r:.200}, which {archive} lacks")


def _read(path: Path) -> bytes:
    """gzip's own checksum tells a damaged file from an edited one."""
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if path.suffix == ".gz" else data
    except (OSError, EOFError, zlib.error) as error:
        raise KVPassError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _by_module(given: Sequence[Path], modules: Sequence[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in given:
        named = f"{path.name.partition('.')[0]}.vmfb"
        module = named if named in modules else MODULE_FILE
        if module not in modules or found.setdefault(module, path) != path:
            names = ", ".join(each.replace(".vmfb", ".mlir") for each in modules)
            raise KVPassError(f"--ir takes one file for a module, named after it: {names:.200}; not {path}")
    return found


def _kept(folder: Path, manifest: Manifest, module: str) -> ModuleSource:
    kept = source_of(folder / module)
    unpacked = kept.with_suffix("")
    if not kept.exists() and unpacked.is_file():  # as gunzip leaves it
        return ModuleSource(module, unpacked, _read(unpacked), is_edited=True)
    try:
        text = _read(kept) if kept.is_file() else b""
    except KVPassError:
        text = b""
    if not text:
        check_files(folder, manifest, [kept.name])
    if unpacked.is_file() and _read(unpacked) != text:
        log.warning("warning: %s is not used; give --ir %s to compile it", unpacked, unpacked)
    return ModuleSource(module, kept, text, is_edited=not is_intact(folder, manifest, kept.name))


def read_sources(folder: Path, manifest: Manifest, given: Sequence[Path]) -> list[ModuleSource]:
    """For each module: the file that was `given` for it, or else the artifact's own."""
    modules = [name for name in manifest.files if name.endswith(".vmfb")]
    paths, sources = _by_module(given, modules), []
    for module in modules:
        if (path := paths.get(module)) is None:
            sources.append(_kept(folder, manifest, module))
            continue
        text, kept = _read(path), source_of(folder / module)
        is_same = is_intact(folder, manifest, kept.name) and _read(kept) == text
        sources.append(ModuleSource(module, path, text, is_edited=not is_same))
    return sources
