"""Copying, editing and checking an artifact's folder."""

import json
import shutil

import numpy as np

import kvpass
from support.matching import TINY_BOUND


def copy_artifact(artifact, folder):
    return shutil.copytree(artifact, folder, dirs_exist_ok=True)


def edit_manifest(folder, change):
    values = json.loads((folder / "manifest.json").read_text())
    change(values)
    (folder / "manifest.json").write_text(json.dumps(values))


def assert_gives(folder, expected):
    """`expected` are the logits of the tokens 0, 1, 2, ..."""
    with kvpass.load(folder, threads=1) as model:
        logits = model.new_sequence().extend(range(len(expected)), all_logits=True)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)
