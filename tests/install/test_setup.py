"""tools/setup and tools/run, with a mock of Python that records what it is asked to do."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ABI = "python/kvpass/targets/kernels/abi.py"
MOCK_PYTHON = """#!/bin/sh
case "$*" in
"-m venv"*)
  echo venv >>"$LOG"; rm -rf .venv; mkdir -p .venv/bin .venv/lib/python3/site-packages
  cp "$0" .venv/bin/python; cp "$0" .venv/bin/pip ;;
"-m pip install"*)
  echo pip >>"$LOG"; sleep "${PIP_SECONDS:-0}"; [ -z "${PIP_IS_KILLED:-}" ] || kill -KILL $$ ;;
*kvpass*) shift; echo "kvpass $*" ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout"
    for name in ("tools", "lib"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / ABI).parent.mkdir(parents=True)
    for name in ("CMakeLists.txt", "pyproject.toml", ABI):
        shutil.copy(ROOT / name, folder / name)
    (tmp_path / "python").write_text(MOCK_PYTHON)
    (tmp_path / "python").chmod(0o755)
    return folder


def start(checkout, *command, **variables):
    variables |= {"PYTHON": str(checkout.parent / "python"), "LOG": str(checkout.parent / "log")}
    return subprocess.Popen(
        [checkout / "tools" / command[0], *command[1:]],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
    )


def steps_of(checkout, *command, **variables):
    """What was run, and then what was printed."""
    (log := checkout.parent / "log").write_text("")
    out = start(checkout, *(command or ["setup"]), **variables).communicate()[0]
    return log.read_text().split() + out.splitlines()


def test_only_changes_set_up_again(checkout):
    assert steps_of(checkout, "run", "plan") == ["venv", "pip", "kvpass plan"]
    assert steps_of(checkout, "run", "plan") == ["kvpass plan"]
    assert [steps_of(checkout, "setup", "test"), steps_of(checkout)] == [["pip"], []]
    for name in ("lib/tile.c", "lib/isa/avx2.h", "lib/new.h", ABI, "pyproject.toml", "tools/constraints.txt"):
        with (checkout / name).open("a") as file:
            file.write("\n")
        assert [steps_of(checkout), steps_of(checkout)] == [["pip"], []]


def test_an_interrupted_set_up_is_finished(checkout):
    assert steps_of(checkout, "run", "plan", PIP_IS_KILLED="1") == ["venv", "pip"]
    packages = checkout / ".venv/lib/python3/site-packages"
    for name in ("whole-1.dist-info", "half-1.dist-info", "~side"):
        (packages / name).mkdir()
    (packages / "whole-1.dist-info" / "INSTALLER").touch()
    assert steps_of(checkout, "run", "plan") == ["pip", "kvpass plan"]
    assert [path.name for path in packages.iterdir()] == ["whole-1.dist-info"]


def test_a_venv_that_has_lost_its_python_is_made_anew(checkout):
    steps_of(checkout)
    shutil.rmtree(checkout / ".venv" / "bin")
    assert steps_of(checkout) == ["venv", "pip"]


def test_two_set_ups_take_turns(checkout):
    both = [start(checkout, "run", "plan", PIP_SECONDS="0.2") for _ in range(2)]
    assert [each.communicate()[0] for each in both] == ["kvpass plan\n"] * 2
    assert (checkout.parent / "log").read_text().split() == ["venv", "pip"]
