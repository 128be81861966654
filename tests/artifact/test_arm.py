"""A whole module for Arm, exported on this host and run by IREE's own Arm build under an emulator."""

import subprocess
import sys
import zipfile
from importlib import metadata

import numpy as np
import pytest

import kvpass
from kvpass.artifact.host import host_machine
from kvpass.artifact.manifest import read_manifest
from kvpass.bench.comparison import INT8_KL_BOUND, compare
from kvpass.targets.cpu.target import find_architecture
from support.arm import EMULATOR, require_emulator
from support.matching import TINY_BOUND
from support.tiny_models import load_reference, reference_logits

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(host_machine() != "x86_64", reason="it exports from x86-64"),
]


@pytest.fixture(scope="module")
def run_on_arm(tmp_path_factory):
    """Gives the logits after the 64 tokens of an artifact's prefill.flags."""
    require_emulator()
    tmp_path = tmp_path_factory.mktemp("arm")
    if find_architecture("neon").kernel_object is None:
        pytest.skip("kvpass was installed before the cross compiler; delete .venv/installed")
    wanted = f"iree-base-runtime=={metadata.version('iree-base-runtime')}"
    options = ["--no-deps", "--platform", "manylinux_2_28_aarch64", "--dest", tmp_path]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, wanted], check=True, capture_output=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    (tool := tmp_path / "iree" / "_runtime_libs" / "iree-run-module").chmod(0o755)

    def run(folder):
        command = [*EMULATOR, tool, "--flagfile=prefill.flags", f"--output=@{tmp_path / 'logits.npy'}"]
        subprocess.run(command, cwd=folder, check=True, timeout=120)
        return np.load(tmp_path / "logits.npy")

    return run


@pytest.mark.parametrize("arch", ["neondot", "neoni8mm"])
def test_int8_products_stay_within_their_bound(tiny, compiled, run_on_arm, arch):
    model = tiny(hidden_size=192, head_dim=32, intermediate_size=128)
    rounded, exact = (
        compiled(model, arch=arch, weights="int8", activations=each) for each in ("int8", "f32")
    )
    assert read_manifest(rounded).options["activations"] == "int8"
    assert 0 < compare(run_on_arm(rounded), run_on_arm(exact)).mean_kl <= INT8_KL_BOUND


def test_a_module_exported_for_neon_matches_there_and_is_refused_here(tiny, compiled, run_on_arm):
    folder = compiled(tiny(), arch="neon")
    assert (folder / "neon.o").is_file()
    expected = reference_logits(load_reference(tiny()), range(64))[-1:]
    np.testing.assert_allclose(run_on_arm(folder), expected, rtol=0, atol=TINY_BOUND)
    with pytest.raises(kvpass.KVPassError, match="the artifact is for aarch64, not x86_64"):
        kvpass.load(folder)
