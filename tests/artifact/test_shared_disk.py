"""On NFS, a lock on a folder is seen only by its own host. Here the other host's work simply has none."""

import os
import shutil
import threading
import time

import pytest

from kvpass.artifact import replacement
from kvpass.artifact.replacement import read_lock, scratch_in
from kvpass.artifact.user_cache import default_folder, remove_cached, remove_leftovers


def scratch_of_another_host(folder, monkeypatch):
    """As `scratch_in` makes it there."""
    folder.mkdir(parents=True, exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(replacement, "_this_host", lambda: "elsewhere")
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        with scratch_in(folder) as new:
            (new / "model.irpa").write_text("weights")
    return new.parent


def age(scratch, *kept):
    for path in {scratch, *scratch.rglob("*")} - set(kept):
        os.utime(path, (then := time.time() - 25 * 3600, then))


def test_another_hosts_export_stays_until_it_is_a_day_old(monkeypatch):
    scratch = scratch_of_another_host(folder := default_folder("model", "1" * 64), monkeypatch)
    age(scratch, weights := scratch / "new" / "model.irpa")
    remove_leftovers()
    assert not remove_cached(folder)
    with scratch_in(folder):
        assert weights.read_text() == "weights"
    age(scratch)
    remove_leftovers()
    assert not folder.exists()


@pytest.mark.parametrize("is_alive", [True, False])
def test_another_host_gets_time_to_move_its_own_files(tmp_path, monkeypatch, is_alive):
    ready = scratch_of_another_host(tmp_path, monkeypatch).replace(tmp_path / ".kvpass-ready")
    monkeypatch.setattr(replacement, "_SECONDS_TO_FINISH", 600 if is_alive else 0.2)

    def finish():
        (ready / "new" / "model.irpa").replace(tmp_path / "moved there")
        shutil.rmtree(ready, ignore_errors=True)

    if is_alive:
        threading.Timer(0.2, finish).start()
    with read_lock(tmp_path):
        assert [path.name for path in tmp_path.iterdir()] == ["moved there" if is_alive else "model.irpa"]


def test_two_hosts_may_remove_the_emptied_folder_at_once(tmp_path, monkeypatch):
    scratch_of_another_host(tmp_path, monkeypatch).replace(tmp_path / ".kvpass-ready")
    monkeypatch.setattr(replacement, "_SECONDS_TO_FINISH", 0)
    remove = shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda path: (remove(path), remove(path)))
    with read_lock(tmp_path):
        assert [path.name for path in tmp_path.iterdir()] == ["model.irpa"]
