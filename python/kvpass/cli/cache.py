"""List or clear the artifacts in the user's cache."""

import argparse
import logging
from contextlib import suppress
from pathlib import Path

from kvpass.artifact.manifest import read_manifest
from kvpass.artifact.user_cache import cache_folder, cached_folders, remove_cached, remove_leftovers
from kvpass.errors import KVPassError
from kvpass.sizes import format_size

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("list", "clear"), nargs="?", default="list", help="default: list")
    parser.add_argument(
        "only", nargs="*", metavar="MODEL|DIR", help="only these models' artifacts, or these folders"
    )


def _describe(folder: Path) -> tuple[str, str]:
    """The model, and the options."""
    try:
        manifest = read_manifest(folder)
    except KVPassError:
        return "-", "not an artifact that this kvpass can load"
    given = [f"{name}={value}" for name, value in manifest.options.items() if value not in (None, False)]
    return manifest.source.model, " ".join(given)


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # an export may be at work
            total += path.stat().st_size if path.is_file() else 0
    return total


def _chosen(names: list[str]) -> list[Path]:
    known = {
        folder: {folder.name, str(folder.resolve()), _describe(folder)[0]} for folder in cached_folders()
    }
    chosen = set() if names else set(known)
    for name in names:
        spellings = {name, str(Path(name).resolve())}
        if not (found := {folder for folder, its_names in known.items() if spellings & its_names}):
            raise KVPassError(f"{cache_folder()} holds nothing of {name}; see kvpass cache list")
        chosen |= found
    return sorted(chosen)


def run(arguments: argparse.Namespace) -> int:
    remove_leftovers()
    sizes = []
    for folder in _chosen(arguments.only):
        size, description = _size(folder), _describe(folder)
        if arguments.action == "clear" and not remove_cached(folder):
            log.warning("an export is writing %s, so it stays", folder)
            continue
        print(folder, format_size(size), *description, sep="\t")
        sizes.append(size)
    verb = "removed from" if arguments.action == "clear" else "in"
    log.info("%d artifacts, %s, %s %s", len(sizes), format_size(sum(sizes)), verb, cache_folder())
    return 0
