"""Whole exports that are killed, interrupted, doubled or short of disk. tests/artifact has each step."""

import os
import signal
import subprocess
import sys

import pytest

import kvpass
from support.artifacts import assert_gives, copy_artifact

pytestmark = pytest.mark.full


def start_export(model, folder, *flags, **keywords):
    command = [sys.executable, "-m", "kvpass.export", model, "-o", folder, *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **keywords)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_ctrl_c_and_a_kill_leave_the_old_artifact_and_the_next_export_clears_up(
    talker, talker_logits, tiny, tmp_path
):
    folder, model = copy_artifact(talker, tmp_path / "out"), tiny(num_hidden_layers=1)
    for number, announcement in [
        (signal.SIGINT, "tracing"),
        (signal.SIGINT, "compiling"),
        (signal.SIGKILL, "compiling"),
    ]:
        export = start_export(model, folder, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        next(line for line in export.stderr if line.startswith(announcement))
        os.killpg(export.pid, number)
        assert "Traceback" not in export.communicate()[1]
        assert export.returncode == (130 if number == signal.SIGINT else -number)
        assert_gives(folder, talker_logits)
        assert (names_in(folder) == names_in(talker)) == (number == signal.SIGINT)
    kvpass.export_model(model, folder)
    assert not list(folder.glob(".*"))


def test_two_exports_at_once(tiny, tmp_path):
    both = [
        start_export(tiny(num_hidden_layers=1), tmp_path / "out", "--context", size) for size in ("40", "50")
    ]
    assert [(each.communicate(), each.returncode)[1] for each in both] == [0, 0]
    with kvpass.load(tmp_path / "out") as model:
        assert model.context in (40, 50) and len(list(model.generate([1], max_tokens=3))) == 3
    assert not list((tmp_path / "out").glob(".*"))


# In a mount namespace of its own: puts the old artifact on a small disk, exports over it, and copies it out.
ON_A_SMALL_DISK = """
mount -t tmpfs -o size="$1" none disk && cp -r old disk/out || exit 99
"$2" -m kvpass.export "$3" -o disk/out; status=$?
cp -r disk/out after; exit $status
"""


@pytest.mark.parametrize("spare", [16, 136], ids=["among the weights", "while compiling"])
def test_a_full_disk(talker, talker_logits, tiny, tmp_path, spare):
    taken = sum(
        -(-path.stat().st_size // 4096) * 4 for path in copy_artifact(talker, tmp_path / "old").iterdir()
    )
    size = f"{taken + spare}k"
    (tmp_path / "disk").mkdir()
    command = ["sh", "-c", ON_A_SMALL_DISK, "sh", size, sys.executable, tiny(num_hidden_layers=1)]
    done = subprocess.run(
        ["unshare", "--map-root-user", "--mount", *command], cwd=tmp_path, capture_output=True, text=True
    )
    if done.returncode == 99 or done.stderr.startswith("unshare:"):
        pytest.skip("this host lets no user mount a tmpfs")
    assert done.returncode == 2 and done.stderr.endswith("cannot write disk/out: the disk is full\n"), (
        done.stderr
    )
    assert_gives(tmp_path / "after", talker_logits)
    assert names_in(tmp_path / "after") == names_in(talker)
