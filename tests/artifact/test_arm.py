"""A whole module for Arm, exported on this host and run by IREE's own Arm build under an emulator."""

import subprocess
import sys
import zipfile
from importlib import metadata

import numpy as np
import pytest

import kvpass
from kvpass.artifact.host import host_machine
from kvpass.targets.cpu.target import find_architecture
from support.arm import EMULATOR, require_emulator
from support.matching import TINY_BOUND
from support.tiny_models import load_reference, reference_logits

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(host_machine() != "x86_64", reason="it exports from x86-64"),
]


def test_a_module_exported_for_neon_matches_there_and_is_refused_here(tiny, compiled, tmp_path):
    require_emulator()
    if find_architecture("neon").kernel_object is None:
        pytest.skip("kvpass was installed before the cross compiler; delete .venv/installed")
    wanted = f"iree-base-runtime=={metadata.version('iree-base-runtime')}"
    options = ["--no-deps", "--platform", "manylinux_2_28_aarch64", "--dest", tmp_path]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, wanted], check=True, capture_output=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    (tool := tmp_path / "iree" / "_runtime_libs" / "iree-run-module").chmod(0o755)

    folder = compiled(tiny(), arch="neon")
    assert (folder / "neon.o").is_file()
    command = [*EMULATOR, tool, "--flagfile=prefill.flags", f"--output=@{tmp_path / 'logits.npy'}"]
    subprocess.run(command, cwd=folder, check=True, timeout=120)
    expected = reference_logits(load_reference(tiny()), range(64))[-1:]
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, rtol=0, atol=TINY_BOUND)
    with pytest.raises(kvpass.KVPassError, match="the artifact is for aarch64, not x86_64"):
        kvpass.load(folder)
