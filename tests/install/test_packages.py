"""Each way to install kvpass, used from outside the checkout. These fetch from the package index."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.serving import as_command
from support.texts import greedy, with_words
from support.tiny_models import VOCABULARY

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]


def run(*command, status=0, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == status, done.stderr
    return done


def new_environment(folder, *packages):
    venv.create(folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", *packages)
    return folder / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as it is, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).stdout.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    tools = new_environment(folder / "venv", "build")
    run(tools / "python", "-m", "build", "--sdist", "--wheel", "--outdir", folder, repository)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture(scope="module")
def talking(tiny, tmp_path_factory):
    words = [f"w{n}" for n in range(VOCABULARY)]
    return with_words(tiny(num_hidden_layers=1), tmp_path_factory.mktemp("talking"), words)


def expected_words(checkpoint):
    return [f"w{token}" for token in greedy(checkpoint, [100, 3, 7], 6) if token != 100]


def assert_answers(commands, model, checkpoint, *flags):
    done = run(
        commands / "kvpass", "generate", model, "--prompt", "w3", "--max-tokens", 6, *flags, cwd=commands
    )
    assert done.stdout.split() == expected_words(checkpoint)
    return done


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_the_main_job(request, repository, talking, tmp_path, form):
    source = f"git+file://{repository}" if form == "git" else request.getfixturevalue("built")[form]
    commands = new_environment(tmp_path / "my venv", "--no-deps", source)
    # The dependencies are linked in, which saves gigabytes. IREE's tools find their real path, so are copied.
    (packages,) = commands.parent.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name == "iree" and form == "wheel":
            shutil.copytree(path, packages / path.name)
        elif "kvpass" not in path.name:
            (packages / path.name).symlink_to(path)
    where = run(commands / "python", "-c", "import kvpass; print(kvpass.__file__)", cwd=commands).stdout
    assert where.startswith(str(packages))
    assert (
        "1 attention blocks and 5 projections use"
        in assert_answers(commands, talking, talking, "--kv-dtype", "f32", "--verbose").stderr
    )
    with as_command(talking, "--kv-dtype", "f32", program=[commands / "kvpass"], cwd=commands) as (_, server):
        answer = server.chat([{"role": "user", "content": "w3"}], max_tokens=6, temperature=0)
    assert answer.choices[0].message.content.split() == expected_words(talking)
    assert "module" in run(commands / "kvpass-opt", input="", cwd=commands).stdout


def test_a_host_with_only_the_runtime(built, talking, compiled, tmp_path):
    manual = (ROOT / "docs" / "install.md").read_text(encoding="utf-8")
    packages = re.search(r"pip install (.*iree-base-runtime.*)", manual)[1].replace('"', "").split()
    commands = new_environment(tmp_path / "venv", *packages)
    new_environment(tmp_path / "venv", "--no-deps", built["wheel"])
    artifact = shutil.copytree(compiled(talking), tmp_path / "copied")
    assert_answers(commands, artifact, talking, "--prompt-cache", tmp_path / "saved")
    assert run(commands / "kvpass", "chat", artifact, "--max-tokens", 2, input="w1\n").stdout.strip()
    assert "tokens/s" in run(commands / "kvpass", "bench", artifact, "--rounds", 1).stdout
    assert "torch (not installed)" in run(commands / "kvpass", "--version").stdout
    for program, *arguments in [
        ["kvpass", "generate", talking, "--prompt", "w1"],
        ["kvpass", "plan", talking],
        ["kvpass", "verify", artifact],
        ["kvpass", "serve", artifact],
        ["kvpass", "generate", artifact, "--prompt", "w1", "--regex", "w1"],
        ["kvpass", "rebuild", artifact],
        ["kvpass-opt", "any.mlir"],
    ]:
        error = run(commands / program, *arguments, status=2).stderr
        assert error.count("\n") == 1 and "is not installed" in error
