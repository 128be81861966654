"""Compiles an artifact's modules again, from the IR that it keeps, for the IREE that is installed."""

import shutil
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from kvpass.artifact.folder import writing_to
from kvpass.artifact.host import host_machine
from kvpass.artifact.integrity import check_files, export_command
from kvpass.artifact.manifest import MANIFEST_FILE, reading, source_of
from kvpass.artifact.replacement import replace_files, scratch_in, write_lock
from kvpass.artifact.vision import VISION_MODULE_FILE
from kvpass.errors import KVPassError
from kvpass.exporter.progress import stage
from kvpass.targets.choice import find_target
from kvpass.targets.compile import compile_again

_IREE = ("iree-base-compiler", "iree-base-runtime")


def rebuild(folder: Path) -> None:
    with reading(folder) as manifest:
        before, described = (folder / MANIFEST_FILE).read_bytes(), manifest.target
        way_out = f"export the model again: {export_command(folder, manifest)}"
        modules = [name for name in manifest.files if name.endswith(".vmfb")]
        sources = [source_of(Path(name)).name for name in modules]
        if described.machine not in ("", host_machine()) and not described.arch.startswith("neon"):
            raise KVPassError(f"the artifact is for {described.machine}; rebuild it on such a host")
        kernels = [name for name in manifest.files if name.endswith(".o")]
        check_files(folder, manifest, [*sources, *kernels])
    target = find_target(described.name, described.arch)

    with writing_to(folder), scratch_in(folder) as new:
        for name in kernels:  # this installation's own may take other arguments
            shutil.copyfile(folder / name, new / name)
        compiled: dict[bytes, str] = {}  # by their IR, which equal ranks share
        for name in modules:
            if (first := compiled.setdefault(source_of(folder / name).read_bytes(), name)) != name:
                shutil.copyfile(new / first, new / name)
                continue
            try:
                with stage(f"compiling {name}"):
                    compile_again(folder / name, target, new / name, is_decoder=name != VISION_MODULE_FILE)
            except KVPassError as error:
                raise KVPassError(f"{str(error).splitlines()[0]}\nInstead, {way_out}") from error
        replace(
            manifest,
            tool_versions=manifest.tool_versions | {tool: metadata.version(tool) for tool in _IREE},
            files=manifest.files | {name: (new / name).stat().st_size for name in modules},
            checksums={name: each for name, each in manifest.checksums.items() if name not in modules},
        ).write(new)
        with write_lock(folder):
            if (folder / MANIFEST_FILE).read_bytes() != before:
                raise KVPassError(f"{folder} was replaced during the rebuild, and is left as it now is")
            replace_files(new, set(), MANIFEST_FILE)
