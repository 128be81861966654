"""reference.npz: transformers' logits, stored in an artifact for a host that cannot compute them."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvpass.artifact.folder import writing_to
from kvpass.artifact.manifest import Manifest
from kvpass.artifact.replacement import replacing
from kvpass.errors import KVPassError

REFERENCE_FILE = "reference.npz"


def _export_of(manifest: Manifest) -> str:
    """A rebuild with edits or flags adds to the hash, and is held to the same reference."""
    return manifest.hash.partition("+")[0]


@dataclass(frozen=True, eq=False)
class Reference:
    ids: list[int]
    logits: np.ndarray
    logit_bound: float

    def write(self, folder: Path, manifest: Manifest) -> Path:
        with writing_to(path := folder / REFERENCE_FILE), replacing(path) as new:
            np.savez(new, export=_export_of(manifest), **vars(self))
        return path


def read_reference(folder: Path, manifest: Manifest) -> Reference | None:
    path, way_out = folder / REFERENCE_FILE, "store it again with kvpass verify --save-reference"
    if not path.exists():
        return None
    try:
        with np.load(path) as file:
            export, stored = (
                str(file["export"]),
                Reference(file["ids"].tolist(), file["logits"], float(file["logit_bound"])),
            )
        fits = stored.logits.shape == (len(stored.ids), manifest.interface.logit_count)
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise KVPassError(f"{path} is damaged ({error}); {way_out}") from error
    if export != _export_of(manifest) or not fits:
        raise KVPassError(f"{path} is from another export; {way_out}")
    return stored
