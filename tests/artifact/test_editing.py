"""`kvpass rebuild` with edited IR and further flags, and `verify` on the result."""

import gzip
import re
import shutil
from pathlib import Path

import pytest

import kvpass
from kvpass.artifact.folder import intact_export
from kvpass.artifact.manifest import read_manifest
from kvpass.artifact.reference import read_reference
from support.artifacts import edit_manifest
from support.commands import run_kvpass
from support.stored import needs_x86


@pytest.fixture
def artifact(tiny, compiled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(compiled(tiny(num_hidden_layers=1)), tmp_path / "artifact")


def text_of(path):
    return gzip.decompress(path.read_bytes()).decode()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def with_sines_for_cosines(text):
    assert "math.cos" in text
    return text.replace("math.cos", "math.sin")


def test_verify_fails_a_wrong_edit_and_passes_the_original_again(artifact, capsys):
    before, original = read_manifest(artifact), text_of(artifact / "model.mlir.gz")
    assert run_kvpass(capsys, "verify", artifact, "--save-reference")[0] == 0
    with kvpass.load(artifact) as model, model.new_sequence() as sequence:
        sequence.extend([1, 2, 3])
        sequence.save("cache.safetensors")

    Path("wrong.mlir").write_text(wrong := with_sines_for_cosines(original))
    assert run_kvpass(capsys, "rebuild", artifact, "--ir", "wrong.mlir")[0] == 0
    status, out, _ = run_kvpass(capsys, "verify", artifact)
    assert status == 1 and "MISMATCH" in out and "has edited IR" in out
    assert text_of(artifact / "model.mlir.gz") == wrong
    assert not intact_export(artifact, before.hash) and read_reference(artifact, read_manifest(artifact))
    with kvpass.load(artifact) as model, pytest.raises(kvpass.KVPassError, match="from another model"):
        model.restore("cache.safetensors")

    assert run_kvpass(capsys, "rebuild", artifact, "--ir", artifact / "model.original.mlir.gz")[0] == 0
    assert run_kvpass(capsys, "verify", artifact)[0] == 0


def test_a_parameter_that_the_weights_lack_is_refused(artifact, capsys):
    before, original = read_manifest(artifact), text_of(artifact / "model.mlir.gz")
    Path("typo.mlir").write_text(original.replace('::"model.norm.', '::"model.nrm.'))
    status, _, log = run_kvpass(capsys, "rebuild", artifact, "--ir", "typo.mlir")
    assert status == 2 and "needs the parameter 'model.nrm." in log
    assert intact_export(artifact, before.hash)


@pytest.mark.parametrize("is_packed", [True, pytest.param(False, marks=pytest.mark.full)])
def test_an_edit_in_place(artifact, capsys, is_packed):
    wrong = with_sines_for_cosines(text_of(kept := artifact / "model.mlir.gz"))
    kept.unlink()
    kept.write_bytes(gzip.compress(wrong.encode())) if is_packed else kept.with_suffix("").write_text(wrong)
    status, _, log = run_kvpass(capsys, "rebuild", artifact)
    assert status == 0 and "is edited" in log
    assert run_kvpass(capsys, "verify", artifact)[0] == 1
    assert intact_export(artifact, read_manifest(artifact).hash) and text_of(kept) == wrong


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        (lambda text: "\n\nnonsense" + text, [], r"does not read edited\.mlir:3: "),
        (lambda text: "module {}", [], "has no function @forward_embeddings"),
        (lambda text: text, ["--ir=absent.mlir"], "--ir takes one file for a module"),
        (lambda text: text, ["--iree-flag=--iree-nonsense"], "Unknown command line argument"),
        (
            lambda text: text,
            ["--iree-flag=--iree-llvmcpu-embedded-linker-path=false"],
            "iree-compile failed",
        ),
    ],
)
def test_a_rebuild_that_fails_changes_nothing(artifact, tmp_path, monkeypatch, capsys, edit, flags, message):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("edited.mlir").write_text(edit(text_of(artifact / "model.mlir.gz")))
    before = contents(artifact)
    status, _, error = run_kvpass(capsys, "rebuild", artifact, "--ir", "edited.mlir", *flags)
    assert status == 2 and re.search(message, error)
    assert contents(artifact) == before


def test_damaged_ir_is_not_taken_for_an_edit(artifact, capsys):
    data = bytearray((artifact / "model.mlir.gz").read_bytes())
    data[len(data) // 2] ^= 1
    (artifact / "model.mlir.gz").write_bytes(data)
    status, _, error = run_kvpass(capsys, "rebuild", artifact)
    assert status == 2 and "is damaged" in error and "kvpass export" in error


@needs_x86
def test_a_manifest_cannot_have_the_compiler_write_files_or_load_code(artifact, tmp_path, capsys):
    folder, plugin = artifact, "--iree-load-plugin=./absent.so"
    recorded = [f"--iree-hal-dump-executable-sources-to={tmp_path / 'dump'}", "--iree-llvmcpu-loop-unrolling"]
    edit_manifest(folder, lambda values: values["options"].update(iree_flag=[*recorded, plugin]))
    status, _, error = run_kvpass(capsys, "rebuild", folder)
    assert status == 2 and plugin in error and "give it again with --iree-flag" in error

    edit_manifest(folder, lambda values: values["options"].update(iree_flag=recorded))
    further = "--iree-llvmcpu-target-cpu-features=+xop"
    assert run_kvpass(capsys, "rebuild", folder, f"--iree-flag={further}")[0] == 0
    manifest = read_manifest(folder)
    assert (
        manifest.options["iree_flag"]
        == manifest.compile_commands["model.vmfb"][-1][-2:]
        == [recorded[1], further]
    )
    assert "xop" in manifest.target.cpu_features and not (tmp_path / "dump").exists()

    assert run_kvpass(capsys, "rebuild", folder, "--reset-iree-flags")[0] == 0
    assert "iree_flag" not in read_manifest(folder).options
    kvpass.load(folder).close()
