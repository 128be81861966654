"""`--iree-flag`, and the commands that the manifest records."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kvpass
from kvpass.artifact.integrity import export_command
from kvpass.artifact.manifest import read_manifest
from kvpass.exporter import pipeline
from kvpass.targets.iree_flags import IreeFlag, is_harmless
from support.artifacts import copy_artifact
from support.commands import run_kvpass
from support.tiny_models import logits_in_phases, random_ids


def test_flags_reach_the_compiler_and_the_manifest(tiny, tmp_path, monkeypatch, capsys):
    (here := tmp_path / "it's $(touch ran)").mkdir()
    monkeypatch.chdir(here)
    flags = [
        "--iree-hal-dump-executable-sources-to=dumps/sources",
        "--iree-scheduling-dump-statistics-format=csv",
    ]
    export = ["export", tiny(num_hidden_layers=1), "-o", "out", *(f"--iree-flag={each}" for each in flags)]
    status, out, log = run_kvpass(capsys, *export)
    assert (status, out) == (0, "out\n") and "Aggregate Statistics" in log
    assert list(Path("dumps/sources").glob("*.mlir")) and not list(tmp_path.rglob("ran"))
    kvpass.load("out").close()

    manifest = read_manifest(Path("out"))
    assert manifest.options["iree_flag"] == flags
    assert manifest.compile_commands["model.vmfb"][-1][-2:] == [flags[0].replace("dumps/", ""), flags[1]]
    assert "/" not in json.dumps(manifest.compile_commands)
    assert f"-sources-to=... --iree-flag={flags[1]} " in export_command(Path("out"), manifest)

    assert "reusing" in run_kvpass(capsys, *export)[2]
    Path("dumps").rename("earlier")
    monkeypatch.setattr(pipeline, "run_pipeline", lambda *_: None)
    assert "reusing" not in run_kvpass(capsys, *export)[2]


@pytest.mark.full
@pytest.mark.parametrize("devices", [1, 3])
def test_the_recorded_commands_make_the_same_module(tiny, compiled, tmp_path, devices):
    def logits():
        with kvpass.load(folder) as model:
            return logits_in_phases(model, random_ids(42))

    folder = copy_artifact(compiled(tiny(num_hidden_layers=1), devices=devices), tmp_path)
    manifest, before = read_manifest(folder), logits()
    data = gzip.decompress((folder / "model.mlir.gz").read_bytes())
    for program, *words in manifest.compile_commands["model.vmfb"]:
        command = [Path(sys.executable).parent / program, *words]
        data = subprocess.run(command, input=data, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    assert abs(len(data) - manifest.files["model.vmfb"]) < 128  # IREE names an executable after its input
    (folder / "model.vmfb").write_bytes(data)
    replace(manifest, files=manifest.files | {"model.vmfb": len(data)}, checksums={}).write(folder)
    np.testing.assert_array_equal(logits(), before)


def test_the_hash_covers_the_flags_and_the_files_that_they_read(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "run_pipeline", lambda *_: None)
    (spec := tmp_path / "spec.mlir").write_text("module {}")
    variants = [[], "--iree-opt-level=O1", ["--iree-opt-level=O2"], f"--iree-codegen-tuning-spec-path={spec}"]
    folders = [kvpass.export_model(tiny(), iree_flag=each) for each in variants]
    spec.write_text("module {} // tuned")
    assert len({*folders, kvpass.export_model(tiny(), iree_flag=variants[-1])}) == len(variants) + 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--iree-opt-levl=O2", "Did you mean '--iree-opt-level=O2'?"),
        ("--iree-opt-level=O9", "not a valid optimization level"),
        ("--iree-llvmcpu-target-cpu", "requires a value"),
        ("--iree-llvmcpu-target-cpu-features=+warp", "IREE does not know that CPU or feature"),
        ("--iree-codegen-tuning-spec-path=absent.mlir", "cannot read absent.mlir"),
        ("--compile-to=flow", "cannot set --compile-to"),
        ("-o=other.vmfb", "cannot set -o"),
        ("-iree-llvmcpu-target-triple=riscv64", "--target, --arch and --devices choose that"),
        ("--iree-input-demote-f32-to-f16", "the kernels and the runtime depend on"),
        ("@flags.txt", "takes one flag"),
        ("", "takes one flag"),
    ],
)
def test_a_bad_flag_is_refused_before_any_work(tiny, tmp_path, capsys, flag, message):
    status, out, error = run_kvpass(capsys, "export", tiny(), "-o", tmp_path / "out", f"--iree-flag={flag}")
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error
    assert not (tmp_path / "out").exists()


def test_an_artifact_takes_no_flags_when_it_is_run(tiny, compiled, capsys):
    status, _, error = run_kvpass(
        capsys, "generate", compiled(tiny()), "--prompt-ids", 1, "--iree-flag=--mlir-timing"
    )
    assert status == 2 and "already compiled, so --iree-flag cannot apply" in error


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--iree-opt-level=O2", True),
        ("--iree-llvmcpu-loop-unrolling", True),
        ("--iree-llvmcpu-stack-allocation-limit=65536", True),
        ("--iree-stream-partitioning-favor=debug", True),
        ("--iree-llvmcpu-target-cpu-features=+avx2,-fma", True),
        ("--iree-load-plugin=plugin", False),
        ("--iree-llvmcpu-embedded-linker-path=linker", False),
        ("--iree-hal-preprocess-executables-with=program", False),
        ("--iree-preprocessing-pass-pipeline=passes", False),
        ("--iree-codegen-tuning-spec-path=spec", False),
        ("--iree-of-a-later-release=1", False),
        ("--view-isel-dags", False),
    ],
)
def test_which_flags_a_manifest_may_ask_for(flag, expected):
    assert is_harmless(IreeFlag(flag)) == expected
