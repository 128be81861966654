"""A module that the installed IREE cannot load is compiled again, without the checkpoint."""

import gzip
import shlex
import struct
from dataclasses import replace

import numpy as np
import pytest

import kvpass
from kvpass.artifact.manifest import read_manifest
from support.artifacts import assert_gives, copy_artifact
from support.commands import run_kvpass
from support.stored import FORMATS, needs_x86, stored_logits
from support.tiny_models import logits_in_phases

BYTECODE_VERSION_FIELD = 13  # of IREE's BytecodeModuleDef


def as_from_an_older_iree(folder):
    """Lowers the major number of the module's bytecode version, in its flatbuffer."""
    data = bytearray((folder / "model.vmfb").read_bytes())
    start = data.index(b"IREE") - 4
    table = start + struct.unpack_from("<I", data, start)[0]
    offsets = table - struct.unpack_from("<i", data, table)[0]
    data[table + struct.unpack_from("<H", data, offsets + 4 + 2 * BYTECODE_VERSION_FIELD)[0] + 2] -= 1
    (folder / "model.vmfb").write_bytes(data)
    manifest = read_manifest(folder)
    replace(manifest, checksums={}, tool_versions={"iree-base-compiler": "3.0.0"}).write(folder)


def test_the_error_gives_the_one_command_that_mends_an_old_module(
    talker, talker_logits, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    as_from_an_older_iree(folder := copy_artifact(talker, tmp_path / 'it\'s $(touch ran), "日本"'))
    status, _, error = run_kvpass(capsys, "generate", folder, "--prompt", "w1")
    assert (status, error.count("\n")) == (2, 2)
    assert "IREE 3.0.0 compiled" in error and "bytecode version" in error
    _, *command = shlex.split(error[error.rindex("kvpass rebuild") :])
    assert run_kvpass(capsys, *command)[:2] == (0, f"{folder}\n")
    assert_gives(folder, talker_logits)
    assert read_manifest(folder).tool_versions["iree-base-compiler"] != "3.0.0"
    assert not list(tmp_path.rglob("ran"))


@needs_x86
@pytest.mark.parametrize("name", ["1", "1-ring"])
def test_an_older_format_is_rebuilt_as_what_it_was(tmp_path, capsys, name):
    (copy_artifact(FORMATS / name, tmp_path) / "model.vmfb").unlink()
    assert run_kvpass(capsys, "rebuild", tmp_path)[0] == 0
    assert read_manifest(tmp_path).format_version == 1
    assert_gives(tmp_path, stored_logits(name))


def test_a_damaged_module_needs_no_export_either(talker, tmp_path):
    (copy_artifact(talker, tmp_path) / "model.vmfb").write_bytes(b"")
    with pytest.raises(kvpass.KVPassError, match="kvpass rebuild"):
        kvpass.load(tmp_path)


def test_an_artifact_that_has_lost_its_ir_is_to_be_exported_again(talker, talking, tmp_path, capsys):
    as_from_an_older_iree(copy_artifact(talker, tmp_path))
    (tmp_path / "model.mlir.gz").unlink()
    for command in ("rebuild", "bench"):
        status, _, error = run_kvpass(capsys, command, tmp_path)
        assert status == 2 and f"export the model again: kvpass export {talking}" in error


def test_ir_that_this_iree_does_not_read_leaves_the_artifact_as_it_was(
    talker, talker_logits, tmp_path, capsys
):
    source = copy_artifact(talker, tmp_path) / "model.mlir.gz"
    source.write_bytes(gzip.compress(b"stream.forgotten_op"))
    manifest = read_manifest(tmp_path)
    replace(manifest, files=manifest.files | {source.name: source.stat().st_size}, checksums={}).write(
        tmp_path
    )
    status, _, error = run_kvpass(capsys, "rebuild", tmp_path)
    assert status == 2 and "does not read" in error and "kvpass export" in error.splitlines()[-1]
    assert_gives(tmp_path, talker_logits)


@pytest.mark.full
@pytest.mark.parametrize("options", [{"devices": 2}, {"no_kernels": True}, {"target": "hip"}], ids=str)
def test_a_new_export_is_rebuilt(tiny, tmp_path, capsys, options):
    def result():
        if "target" in options:
            return [b"amdhsa" in (tmp_path / "model.vmfb").read_bytes(), len(list(tmp_path.iterdir()))]
        with kvpass.load(tmp_path) as model:
            return logits_in_phases(model, list(range(42)))

    kvpass.export_model(tiny(num_hidden_layers=1), tmp_path, **options)
    before = result()
    (tmp_path / "model.vmfb").unlink()
    assert run_kvpass(capsys, "rebuild", tmp_path)[0] == 0
    assert np.any(before)
    np.testing.assert_array_equal(result(), before)
