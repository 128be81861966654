"""Compiles an artifact's modules again: for the installed IREE, from edited IR, or with other flags."""

import hashlib
import logging
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from kvpass.artifact.folder import writing_to
from kvpass.artifact.integrity import check_files, export_command, is_intact
from kvpass.artifact.manifest import MANIFEST_FILE, Manifest, reading, source_of
from kvpass.artifact.manifest_parts import TargetDescription
from kvpass.artifact.replacement import replace_files, scratch_in, write_lock
from kvpass.artifact.user_cache import cache_folder
from kvpass.artifact.vision import VISION_MODULE_FILE
from kvpass.errors import KVPassError
from kvpass.exporter.kept_ir import ModuleSource, read_sources
from kvpass.exporter.progress import progress, warn
from kvpass.ir.devices import device_count
from kvpass.ir.pass_manager import mlir_context
from kvpass.targets.choice import find_target
from kvpass.targets.compile import compile_again, compile_commands, keep_source
from kvpass.targets.iree_flags import IreeFlag, is_harmless
from kvpass.targets.target import Target

log = logging.getLogger(__name__)

_IREE = ("iree-base-compiler", "iree-base-runtime")


def _recorded_flags(manifest: Manifest) -> list[str]:
    flags = manifest.options.get("iree_flag", [])
    return list(map(str, flags)) if isinstance(flags, list) else [str(flags)]


def _replayed(recorded: Sequence[str], given: Sequence[str]) -> list[str]:
    """The artifact may be a stranger's, so its manifest cannot make the compiler touch a file or run code."""
    replaced, flags = {IreeFlag(each).name for each in given}, []
    for flag in (each for each in map(IreeFlag, recorded) if each.name not in replaced):
        if flag.written:
            log.info("--%s is not repeated, as it only wrote files", flag.name)
        elif is_harmless(flag):
            flags.append(flag.text)
        else:
            raise KVPassError(
                f"the artifact was compiled with {shlex.quote(flag.text)!r:.200}, which may name a file or a "
                "program, or be unknown to this IREE; give it again with --iree-flag, or --reset-iree-flags"
            )
    return flags


def _described(target: Target, before: TargetDescription) -> TargetDescription:
    """The artifact keeps its own kernels, whichever this host would choose."""
    needed = [*target.features_needed_by(before.kernels), *target.description.cpu_features]
    return replace(before, cpu_features=list(dict.fromkeys(needed)))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _compile(
    sources: Sequence[ModuleSource], target: Target, folder: Path, new: Path
) -> dict[str, list[list[str]]]:
    """Gives each module's commands."""
    compiled: dict[bytes, str] = {}  # by their IR, which equal ranks share
    commands: dict[str, list[list[str]]] = {}
    for source in sources:
        name, is_decoder = source.module, source.module != VISION_MODULE_FILE
        if (first := compiled.setdefault(source.text, name)) != name:
            shutil.copyfile(new / first, new / name)
            commands[name] = commands[first]
            continue
        with progress(f"compiling {name}"), mlir_context():
            owner = source.parse()
            if source.is_edited:
                source.check_parameters(owner, folder)
            commands[name] = compile_commands(target, device_count(owner.operation), is_decoder=is_decoder)
            compile_again(owner.operation, target, new / name, is_decoder=is_decoder)
    return commands


def _keep_edit(source: ModuleSource, folder: Path, manifest: Manifest, new: Path) -> None:
    """And, once, the IR that it takes the place of."""
    kept = source_of(folder / source.module)
    original = kept.name.replace(".mlir", ".original.mlir")
    if not (folder / original).exists() and is_intact(folder, manifest, kept.name):
        shutil.copyfile(kept, new / original)
    keep_source(source.text, new / source.module)


def rebuild(
    folder: Path, edited: Sequence[Path] = (), iree_flags: Sequence[str] = (), resets_flags: bool = False
) -> None:
    with reading(folder) as manifest:
        before, described = (folder / MANIFEST_FILE).read_bytes(), manifest.target
        kernels = [name for name in manifest.files if name.endswith(".o")]
        sources = read_sources(folder, manifest, edited)
        check_files(folder, manifest, kernels)
    recorded = _recorded_flags(manifest)
    flags = [*_replayed([] if resets_flags else recorded, iree_flags), *iree_flags]
    target = find_target(described.name, described.arch, flags)
    if target.description.machine != described.machine:
        raise KVPassError(f"the artifact is for {described.machine}; rebuild it on such a host")
    edits = [each for each in sources if each.is_edited]
    for each in edits:
        log.info("%s is edited; kvpass verify holds the result against transformers", each.path)
    if edits and folder.resolve().parent == cache_folder().resolve():
        warn(
            [f"{folder} is in the cache, where the model's next export replaces it; copy it to keep the edit"]
        )

    with writing_to(folder), scratch_in(folder) as new:
        for name in kernels:  # this installation's own may take other arguments
            shutil.copyfile(folder / name, new / name)
        try:
            commands = _compile(sources, target, folder, new)
        except KVPassError as error:
            if edits or iree_flags:
                raise
            way_out = f"export the model again: {export_command(folder, manifest)}"
            raise KVPassError(f"{str(error).splitlines()[0]}\nInstead, {way_out}") from error
        for each in edits:
            _keep_edit(each, folder, manifest, new)
        for path in filter(Path.is_dir, list(new.iterdir())):  # a flag's, which has no place in an artifact
            shutil.rmtree(path)
        written = {path.name: path.stat().st_size for path in new.iterdir()}
        changes = _digest(manifest.changes, [each.text for each in edits]) if edits else manifest.changes
        # No export may take it for its own. What comes before the + still names the saved reference.
        suffix = _digest(changes, flags)[:16]
        is_changed = edits or iree_flags or flags != recorded
        options = {name: each for name, each in manifest.options.items() if name != "iree_flag"}
        replace(
            manifest,
            hash=f"{manifest.hash.partition('+')[0]}+{suffix}" if is_changed else manifest.hash,
            changes=changes,
            options=options | ({"iree_flag": flags} if flags else {}),
            target=_described(target, described),
            compile_commands=commands,
            tool_versions=manifest.tool_versions | {tool: metadata.version(tool) for tool in _IREE},
            files=manifest.files | written,
            checksums={name: each for name, each in manifest.checksums.items() if name not in written},
        ).write(new)
        with write_lock(folder):
            if (folder / MANIFEST_FILE).read_bytes() != before:
                raise KVPassError(f"{folder} was replaced during the rebuild, and is left as it now is")
            replace_files(new, set(), MANIFEST_FILE)
