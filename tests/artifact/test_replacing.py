"""However an export ends, its folder holds the old artifact or the whole new one."""

import errno
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

import kvpass
from kvpass.artifact.folder import check_replaceable, write_whole, writing_artifact
from kvpass.artifact.manifest import read_manifest
from kvpass.exporter.find_artifact import find_artifact
from support.artifacts import assert_gives, copy_artifact

# Installs an artifact in folders 0, 1, 2, ..., and is killed at that step of its dealings with files.
KILLED_AT_EACH_STEP = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from kvpass.artifact.folder import writing_artifact

new, base, *old = map(Path, sys.argv[1:])
for last in itertools.count():
    folder, steps = base / str(last), itertools.count()
    if old:
        shutil.copytree(old[0], folder)
        (folder / "notes.txt").write_text("mine")
    if not os.fork():
        sys.addaudithook(
            lambda event, _: event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
            and next(steps) == last
            and os.kill(os.getpid(), signal.SIGKILL)
        )
        with writing_artifact(folder) as scratch:
            shutil.copytree(new, scratch, dirs_exist_ok=True)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        print(last + 1)
        break
"""


@pytest.fixture
def other(tiny, compiled):
    """The talker's weights in another module, and without its tokenizer's files."""
    return compiled(tiny(), devices=2)


def install(folder, artifact):
    with writing_artifact(folder) as new:
        copy_artifact(artifact, new)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def killed_at_each_step(new, base, *old):
    command = [sys.executable, "-c", KILLED_AT_EACH_STEP, new, base, *old]
    count = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert count > 30
    return [base / str(step) for step in range(count)]


def test_a_replacement_that_is_killed_at_any_step(talker, talker_logits, other, tmp_path):
    found = []
    for folder in killed_at_each_step(other, tmp_path, talker):
        found.append(read_manifest(find_artifact(folder)).hash)
        assert_gives(folder, talker_logits)
        install(folder, talker)
        assert names_in(folder) == names_in(talker) | {"notes.txt"}
    assert [each for each, _ in groupby(found)] == [read_manifest(each).hash for each in (talker, other)]


def test_a_first_export_that_is_killed_at_any_step(talker, talker_logits, other, tmp_path):
    for folder in killed_at_each_step(other, tmp_path):
        check_replaceable(folder)
        if (folder / "manifest.json").exists():
            assert_gives(folder, talker_logits)
        else:
            assert not list(folder.glob("model.*"))
        install(folder, talker)
        assert names_in(folder) == names_in(talker)


def test_writers_and_readers_at_once(talker, talker_logits, other, tmp_path):
    install(folder := tmp_path / "out", talker)
    by_hash = {read_manifest(each).hash: each for each in (talker, other)}

    def work(artifact):
        for _ in range(8):
            install(folder, artifact)
            with kvpass.load(folder, threads=1) as model:  # which checks the files against the manifest
                assert model.manifest.hash in by_hash

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, by_hash.values()))
    last = by_hash[read_manifest(folder).hash]
    assert_gives(folder, talker_logits)
    assert names_in(folder) == names_in(last)


def test_a_running_export_is_not_taken_for_a_leftover(talker, talker_logits, other, tmp_path):
    with writing_artifact(tmp_path) as slow:
        copy_artifact(talker, slow)
        quick = threading.Thread(target=install, args=(tmp_path, other))
        quick.start()
        quick.join()
        assert read_manifest(tmp_path) == read_manifest(other)
    assert read_manifest(tmp_path) == read_manifest(talker)
    assert_gives(tmp_path, talker_logits)


def test_a_loaded_model_outlives_its_files(talker, other, tmp_path):
    with kvpass.load(copy_artifact(talker, tmp_path)) as model:
        before = [token.id for token in model.generate([1, 2], max_tokens=5)]
        install(tmp_path, other)
        assert [token.id for token in model.generate([1, 2], max_tokens=5)] == before


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), Exception("No space left")]
)
def test_a_write_that_finds_the_disk_full(talker, talker_logits, tmp_path, error):
    with (
        pytest.raises(kvpass.KVPassError, match="the disk is full"),
        writing_artifact(copy_artifact(talker, tmp_path)) as new,
    ):
        (new / "model.irpa").write_text("half")
        raise error
    assert_gives(tmp_path, talker_logits)
    assert names_in(tmp_path) == names_in(talker)


@pytest.mark.parametrize("manifest", [None, "{}", "{", '{"format": "other", "files": {"model.vmfb": 1}}'])
def test_a_folder_that_only_looks_like_an_artifact_is_left_alone(other, tmp_path, manifest):
    (tmp_path / "model.vmfb").write_text("mine")
    if manifest:
        (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(kvpass.KVPassError, match="is not a kvpass artifact"):
        install(tmp_path, other)
    assert (tmp_path / "model.vmfb").read_text() == "mine" and len(names_in(tmp_path)) == 1 + bool(manifest)


def test_a_manifest_cannot_have_files_outside_its_folder_deleted(talker, other, tmp_path):
    (outside := tmp_path / "outside").write_text("mine")
    values = json.loads((copy_artifact(talker, tmp_path / "out") / "manifest.json").read_text())
    values["files"] |= {"../outside": 4, str(outside): 4, "..": 0, "\0": 0}
    (tmp_path / "out" / "manifest.json").write_text(json.dumps(values))
    install(tmp_path / "out", other)
    assert outside.read_text() == "mine"


def test_links_among_the_leftovers_are_not_followed(talker, other, tmp_path):
    (tmp_path / "outside" / "new").mkdir(parents=True)
    (mine := tmp_path / "outside" / "new" / "mine").touch()
    (copy_artifact(talker, folder := tmp_path / "out") / ".kvpass-partial-x").symlink_to(tmp_path / "outside")
    install(folder, other)
    (folder / ".kvpass-ready").symlink_to(tmp_path / "outside")
    with pytest.raises(kvpass.KVPassError, match="links to another folder"):
        kvpass.load(folder)
    assert mine.exists()


def test_further_chat_templates_do_not_stop_the_next_export(talker, other, tmp_path):
    for _ in range(2):
        with writing_artifact(tmp_path) as new:
            shutil.copytree(other, copy_artifact(talker, new) / "additional_chat_templates")
    assert names_in(tmp_path) == names_in(talker)


def test_a_single_file_clears_leftovers_and_touches_nothing_else(tmp_path):
    (tmp_path / ".kvpass-partial-dead").mkdir()
    (tmp_path / ".kvpass-ready" / "obsolete").mkdir(parents=True)  # as anyone could leave in /tmp
    for folder in (tmp_path, tmp_path / ".kvpass-ready" / "obsolete"):
        (folder / "mine").touch()
    write_whole(tmp_path / "a.mlir", "text")
    assert names_in(tmp_path) == {"a.mlir", "mine", ".kvpass-ready"}
