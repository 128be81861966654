"""Checks an artifact's files against its manifest, and names the command that repairs them."""

import re
import shlex
from pathlib import Path
from typing import Any

from kvpass.artifact.checksum import BY_PAGES, file_checksum
from kvpass.artifact.manifest import MODULE_FILE, Manifest, source_of
from kvpass.artifact.ranks import rank_files
from kvpass.errors import KVPassError

# A manifest's word is not enough for these options, or for an abbreviation of one.
_RUN_CODE = ("trust_remote_code", "iree_flag", "load_pass_plugin", "add_pass")


def _as_argument(path: Path | str) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _compiler_words(options: dict[str, Any], without: tuple[str, ...]) -> list[str]:
    """Where one may name a file, the user must fill that in."""
    flags, plugins, passes = (
        list(map(str, given)) if isinstance(given := options.get(name), list) else []
        for name in ("iree_flag", "load_pass_plugin", "add_pass")
    )
    flags = [each for each in flags if "arch" not in without or "-target-cpu" not in each]
    shown = [
        each if re.fullmatch(r"[\w-]+(=[\w+,-]*)?", each) else f"{each.partition('=')[0]}=..."
        for each in flags
    ]
    return [
        *(f"--iree-flag={each}" for each in shown),
        *(f"--load-pass-plugin=.../{Path(each).name}" for each in plugins),
        *(f"--add-pass={each}" for each in passes),
    ]


def export_command(folder: Path, manifest: Manifest, *, without: tuple[str, ...] = ()) -> str:
    """A manifest cannot consent to --trust-remote-code, so that is left for the export to ask."""
    words = ["kvpass", "export", _as_argument(manifest.source.model)]
    options = {"revision": manifest.source.revision or None} | manifest.options
    # Without `asked_activations`, `options` has only the outcome, which float weights chose by themselves.
    has_integers = str(options.get("weights")).startswith("int")
    options["activations"] = manifest.asked_activations or (has_integers and options.get("activations"))
    if "arch" in without and manifest.compile_commands and not manifest.target.kernels:
        options["no_kernels"] = False  # that CPU had none
    words += _compiler_words(options, without)
    for name, value in options.items():
        is_given = value is not None and value is not False and re.fullmatch("[a-z_]+", name)
        if is_given and name not in without and not any(each.startswith(name) for each in _RUN_CODE):
            words.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return shlex.join([*words, "-o", _as_argument(folder)])


def way_to_a_module(folder: Path, manifest: Manifest) -> str:
    module = rank_files(0)[0] if manifest.is_distributed else MODULE_FILE
    if is_intact(folder, manifest, source_of(Path(module)).name):
        return f"run, where IREE's compiler is installed: kvpass rebuild {shlex.quote(_as_argument(folder))}"
    return f"export the model again: {export_command(folder, manifest)}"


def _fault(folder: Path, manifest: Manifest, name: str) -> str | None:
    path = folder / name
    try:
        if not path.is_file() or path.stat().st_size != manifest.files.get(name):
            return "is missing or has the wrong size"
        if file_checksum(path, manifest.checksums[name].startswith(BY_PAGES)) != manifest.checksums[name]:
            return "is damaged: its checksum is wrong"
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return None


def is_intact(folder: Path, manifest: Manifest, name: str) -> bool:
    return _fault(folder, manifest, name) is None


def check_files(folder: Path, manifest: Manifest, names: list[str]) -> None:
    """IREE trusts its files: a changed bit in a module can crash it, and one in a weight goes unnoticed."""
    for name in names:
        if fault := _fault(folder, manifest, name):
            way_out = (
                way_to_a_module(folder, manifest)
                if name.endswith(".vmfb")
                else f"export the model again: {export_command(folder, manifest)}"
            )
            copy = "copy it from where it was exported, or " if manifest.is_distributed else ""
            raise KVPassError(f"{folder / name} {fault}; {copy}{way_out}")
