"""However an export ends, its folder holds the old artifact or the whole new one."""

import errno
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvpass
from kvpass.artifact.folder import check_replaceable, staging, write_whole
from kvpass.artifact.manifest import read_manifest
from kvpass.exporter.find_artifact import find_artifact
from support.stored import FORMATS, NEWEST, assert_runs_as, copy_stored, needs_x86

pytestmark = needs_x86

NAMES = {read_manifest(FORMATS / name).hash: name for name in (NEWEST, "1-ring")}

# Installs an artifact in folders 0, 1, 2, ..., and is killed at that step of its dealings with files.
KILLED_AT_EACH_STEP = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from kvpass.artifact.folder import staging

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
        with staging(folder) as scratch:
            shutil.copytree(new, scratch, dirs_exist_ok=True)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        print(last + 1)
        break
"""


def install(folder, name):
    with staging(folder) as new:
        copy_stored(new, name)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def killed_at_each_step(base, *old):
    command = [sys.executable, "-c", KILLED_AT_EACH_STEP, FORMATS / "1-ring", base, *old]
    count = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert count > 30
    return [base / str(step) for step in range(count)]


def test_a_replacement_that_is_killed_at_any_step(tmp_path):
    found = []
    for folder in killed_at_each_step(tmp_path, FORMATS / NEWEST):
        found.append(NAMES[read_manifest(find_artifact(folder)).hash])
        assert_runs_as(folder, found[-1])
        install(folder, "1")
        assert names_in(folder) == names_in(FORMATS / "1") | {"notes.txt"}
    assert found == sorted(found, key=lambda name: name != NEWEST) and set(found) == {NEWEST, "1-ring"}


def test_a_first_export_that_is_killed_at_any_step(tmp_path):
    for folder in killed_at_each_step(tmp_path):
        check_replaceable(folder)
        if (folder / "manifest.json").exists():
            assert_runs_as(folder, "1-ring")
        else:
            assert not list(folder.glob("model.*"))
        install(folder, "1")
        assert names_in(folder) == names_in(FORMATS / "1")


def test_writers_and_readers_at_once(tmp_path):
    install(folder := tmp_path / "out", NEWEST)

    def work(name):
        for _ in range(8):
            install(folder, name)
            with kvpass.load(folder, threads=1) as model:  # which checks the files against the manifest
                assert model.manifest.hash in NAMES

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, NAMES.values()))
    last = NAMES[read_manifest(folder).hash]
    assert_runs_as(folder, last)
    assert names_in(folder) == names_in(FORMATS / last)


def test_a_running_export_is_not_taken_for_a_leftover(tmp_path):
    with staging(tmp_path) as slow:
        copy_stored(slow)
        other = threading.Thread(target=install, args=(tmp_path, "1"))
        other.start()
        other.join()
        assert_runs_as(tmp_path, "1")
    assert_runs_as(tmp_path)


def test_a_loaded_model_outlives_its_files(tmp_path):
    with kvpass.load(copy_stored(tmp_path)) as model:
        before = [token.id for token in model.generate([1, 2], max_tokens=5)]
        install(tmp_path, "1-ring")
        assert [token.id for token in model.generate([1, 2], max_tokens=5)] == before


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), Exception("No space left")]
)
def test_a_write_that_finds_the_disk_full(tmp_path, error):
    with pytest.raises(kvpass.KVPassError, match="the disk is full"), staging(copy_stored(tmp_path)) as new:
        (new / "model.irpa").write_text("half")
        raise error
    assert_runs_as(tmp_path)
    assert names_in(tmp_path) == names_in(FORMATS / NEWEST)


@pytest.mark.parametrize("manifest", [None, "{}", "{", '{"format": "other", "files": {"model.vmfb": 1}}'])
def test_a_folder_that_only_looks_like_an_artifact_is_left_alone(tmp_path, manifest):
    (tmp_path / "model.vmfb").write_text("mine")
    if manifest:
        (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(kvpass.KVPassError, match="is not a kvpass artifact"):
        install(tmp_path, "1")
    assert (tmp_path / "model.vmfb").read_text() == "mine" and len(names_in(tmp_path)) == 1 + bool(manifest)


def test_a_manifest_cannot_have_files_outside_its_folder_deleted(tmp_path):
    (outside := tmp_path / "outside").write_text("mine")
    values = json.loads((copy_stored(tmp_path / "out") / "manifest.json").read_text())
    values["files"] |= {"../outside": 4, str(outside): 4, "..": 0, "\0": 0}
    (tmp_path / "out" / "manifest.json").write_text(json.dumps(values))
    install(tmp_path / "out", "1")
    assert outside.read_text() == "mine"


def test_links_among_the_leftovers_are_not_followed(tmp_path):
    (tmp_path / "outside" / "new").mkdir(parents=True)
    (mine := tmp_path / "outside" / "new" / "mine").touch()
    (copy_stored(folder := tmp_path / "out") / ".kvpass-partial-x").symlink_to(tmp_path / "outside")
    install(folder, "1")
    (folder / ".kvpass-ready").symlink_to(tmp_path / "outside")
    with pytest.raises(kvpass.KVPassError, match="links to another folder"):
        kvpass.load(folder)
    assert mine.exists()


def test_further_chat_templates_do_not_stop_the_next_export(tmp_path):
    for _ in range(2):
        with staging(tmp_path) as new:
            shutil.copytree(FORMATS / "1", copy_stored(new) / "additional_chat_templates")
    assert names_in(tmp_path) == names_in(FORMATS / NEWEST)


def test_a_single_file_clears_leftovers_and_touches_nothing_else(tmp_path):
    (tmp_path / ".kvpass-partial-dead").mkdir()
    (tmp_path / ".kvpass-ready" / "obsolete").mkdir(parents=True)  # as anyone could leave in /tmp
    for folder in (tmp_path, tmp_path / ".kvpass-ready" / "obsolete"):
        (folder / "mine").touch()
    write_whole(tmp_path / "a.mlir", "text")
    assert names_in(tmp_path) == {"a.mlir", "mine", ".kvpass-ready"}
