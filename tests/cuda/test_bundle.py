"""The bundle, rehearsed on the stand-in driver."""

import json
import platform
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support.simulated_cuda import TOOL

pytestmark = pytest.mark.full
SOURCES = Path(__file__).parents[2] / "tools/cuda_bundle"


@pytest.fixture(scope="module")
def bundle(made_once):
    def prepare(folder):
        subprocess.run(
            [sys.executable, SOURCES / "prepare.py", folder, "--rehearsal", "--no-wheels"], check=True
        )

    return made_once("bundle", (), prepare)


def run(bundle, folder, *flags, python=sys.executable):
    """The status, the output and the figures."""
    command = [sys.executable, TOOL, "--arch=sm_90", "--ptx=8.0", python, bundle / "run.py", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    lines = path.read_text().splitlines() if (path := folder / "results.jsonl").exists() else []
    return done.returncode, done.stdout + done.stderr, list(map(json.loads, lines))


def test_every_part_gives_its_figures(bundle, tmp_path):
    status, output, results = run(bundle, tmp_path)
    assert status == 0 and "its times mean nothing" in output, output
    assert [each["matches"] for each in results if each["part"] == "tiny"] == [True, True]
    for part in ("bf16", "int4", "pytorch"):
        timed = {each["name"] for each in results if each["part"] == part and each.get("tokens/s", 0) > 0}
        assert timed == {"decode at depth 8", "decode at depth 140", "prefill of 40"}
    variants = [each for each in results if each["part"] == "kernels"]
    assert all(each["agrees"] and each["microseconds"] > 0 for each in variants)
    assert len(variants) >= 3 * len({each["name"] for each in variants}) > 0


def test_its_wheels_are_all_that_a_bare_python_needs(bundle, tmp_path, monkeypatch):
    """This asks PyPI."""
    monkeypatch.syspath_prepend(SOURCES)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    from prepare import download_wheels

    copy = shutil.copytree(bundle, tmp_path / "copy")
    assert download_wheels(copy / "wheels", "{}.{}".format(*sys.version_info), platform.machine())
    venv.create(tmp_path / "bare", symlinks=True)
    parts = "tiny", "int4", "pytorch"
    status, output, results = run(copy, tmp_path, "--only", *parts, python=tmp_path / "bare/bin/python")
    assert status == 0 and "has no PyTorch" in output, output
    assert {each["part"] for each in results} == {"card", *parts}


@pytest.mark.parametrize("flag", ["--scratch", "--results"])
def test_a_missing_folder_is_refused_before_any_part(bundle, tmp_path, flag):
    status, output, _ = run(bundle, tmp_path, flag, "missing/name")
    assert status == 2 and "missing/name" in output and "==" not in output


def test_a_tiny_model_that_is_over_its_bound_on_any_card_is_not_bundled(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SOURCES)
    import tiny_artifacts
    from scales import REHEARSAL

    sharp = "gemma3", {"head_dim": 256, "query_pre_attn_scalar": 1}, {"kv_dtype": "bf16"}
    monkeypatch.setattr(tiny_artifacts, "MODELS", {"sharp": sharp})
    with pytest.raises(SystemExit, match=r"sharp might fail .* over its bound"):
        tiny_artifacts.export_tiny_models(tmp_path / "artifacts", tmp_path, REHEARSAL)


def test_wrong_logits_and_a_wrong_variant_fail_it(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    with tarfile.open(bundle / "artifacts.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "artifacts")
    with np.load(path := tmp_path / "artifacts/tiny/bf16/reference.npz") as file:
        stored = dict(file)
    stored["logits"][-1, 0] += 3e-4
    np.savez(path, **stored)
    with tarfile.open(copy / "artifacts.tar.xz", "w:xz", preset=0) as archive:
        archive.add(tmp_path / "artifacts", ".")
    with zipfile.ZipFile(bundle / "variants.zip") as old, zipfile.ZipFile(copy / "variants.zip", "w") as new:
        case = next(each for each in json.loads(old.read("cases.json")) if each["name"].startswith("qkv"))
        list(case["variants"].values())[-1][-1]["grid"][0] -= 1
        for name in old.namelist():
            new.writestr(name, json.dumps([case]) if name == "cases.json" else old.read(name))

    status, output, results = run(copy, tmp_path, "--only", "tiny", "kernels")
    assert status == 1 and "tiny: failed" in output and "kernels: failed" in output
    assert [each["name"] for each in results if each.get("matches") is False] == ["bf16"]
    assert [each["agrees"] for each in results if "agrees" in each] == [True] * (
        len(case["variants"]) - 1
    ) + [False]


def test_it_ends_on_time(bundle, tmp_path):
    status, output, _ = run(bundle, tmp_path, "--seconds", "0.01")
    assert status == 1 and output.count("ran out of time") == 5
