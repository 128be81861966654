"""NVIDIA's own assembler, on the PTX that a driver would get. The stand-in is laxer, and has no registers."""

import json
import re
import subprocess
import zipfile
from importlib.resources import files
from pathlib import Path

import pytest
import torch

from support.families import FAMILIES

pytestmark = pytest.mark.full
MAX_SPILLED_BYTES = 16  # of a thread: ptxas gives up a few words to fit another block


def assemble(ptx, arch, folder):
    """For each function, the bytes that a thread keeps in memory in place of registers."""
    (folder / "kernel.ptx").write_bytes(ptx)
    ptxas = files("nvidia.cuda_nvcc") / "bin" / "ptxas"
    command = [str(ptxas), "--verbose", "--warning-as-error", f"--gpu-name={arch}", "kernel.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(each) for each in re.findall(r"(\d+) bytes stack frame", done.stderr)]


@pytest.fixture
def large_kernels(tmp_path, monkeypatch):
    """Those that an export chooses at Llama-3-8B's shapes, by the bundle's names for them."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools/cuda_bundle")
    from scales import FULL
    from variants import write_variants

    write_variants(tmp_path / "variants.zip", FULL)
    with zipfile.ZipFile(tmp_path / "variants.zip") as archive:
        cases = json.loads(archive.read("cases.json"))
        return {
            case["name"]: archive.read(next(iter(case["variants"].values()))[-1]["ptx"]) for case in cases
        }


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90", "sm_120"])
def test_a_large_models_kernels_stay_in_registers(large_kernels, tmp_path, arch):
    spilled = {name: max(assemble(ptx, arch, tmp_path)) for name, ptx in large_kernels.items()}
    assert spilled and {name: each for name, each in spilled.items() if each > MAX_SPILLED_BYTES} == {}


def test_a_whole_module_is_accepted(tiny, compiled, tmp_path):
    """CUDA's own kernels, the portable ones, and what IREE generates."""
    model_type, config = FAMILIES["qwen3_5"]
    folder = compiled(tiny(model_type, **config, dtype=torch.bfloat16), target="cuda")
    (module,) = folder.glob("*.vmfb")
    texts = re.findall(rb"\.version \d\.\d\n[^\0]*", module.read_bytes())
    assert {b"mma.sync" in each for each in texts} == {False, True}
    assert all(assemble(each, "sm_90", tmp_path) for each in texts)
