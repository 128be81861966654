"""Artifacts that are kept as test data, for tests that need one and no export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kvpass
from kvpass.artifact.host import host_machine

FORMATS = Path(__file__).parents[1] / "artifact" / "formats"
NEWEST = "2"

needs_x86 = pytest.mark.skipif(host_machine() != "x86_64", reason="the stored modules are x86-64 code")


def copy_stored(folder, name=NEWEST):
    return shutil.copytree(FORMATS / name, folder, dirs_exist_ok=True)


def edit_manifest(folder, change):
    values = json.loads((folder / "manifest.json").read_text())
    change(values)
    (folder / "manifest.json").write_text(json.dumps(values))


def assert_runs_as(folder, name=NEWEST):
    with kvpass.load(folder, threads=1) as model:
        logits = model.new_sequence().extend(range(42), all_logits=True)
    np.testing.assert_allclose(logits, np.load(FORMATS / f"{name}.npy")[:42], rtol=0, atol=1e-4)
