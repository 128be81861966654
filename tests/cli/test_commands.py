"""What all commands share: help, versions, and the form of a refusal."""

import io
import os
import shlex
import sys
from importlib import metadata

import pytest

import kvpass
from kvpass.cli.main import COMMANDS, main, make_parser
from support.commands import run_kvpass, run_tool


def exit_of(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code, *capsys.readouterr()


def test_the_version_names_the_toolchain(capsys):
    status, out, _ = exit_of(capsys, "--version")
    assert status == 0 and out.startswith("kvpass ")
    for package in ("iree-base-compiler", "iree-base-runtime", "torch", "torch-mlir", "transformers"):
        assert f"\n{package} {metadata.version(package)}\n" in out


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_has_examples_that_parse(capsys, command):
    status, out, _ = exit_of(capsys, *command, "--help")
    examples = out.partition("examples:\n")[2].partition("\n\n")[0].strip().splitlines()
    assert status == 0 and examples
    for example in examples:
        assert make_parser().parse_args(shlex.split(example)[1:]).run


@pytest.mark.parametrize(
    "arguments", [[], ["fly"], ["generate", "a"], ["plan", "a", "--devices", "two"]], ids=str
)
def test_a_wrong_command_line_is_one_line(capsys, arguments):
    status, out, err = exit_of(capsys, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and "--help" in err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (kvpass.KVPassError("one\ntwo\nthree"), 2, "one\ntwo three"),
        (PermissionError(13, "Permission denied", "a"), 2, "a: Permission denied"),
        (MemoryError(), 2, "there is too little memory"),
        (
            KeyError("key"),
            70,
            "unexpected KeyError: 'key'\nThis is a fault in kvpass; --debug shows where it came from",
        ),
    ],
)
def test_only_debug_gives_a_traceback(capsys, monkeypatch, error, status, message):
    def fail(arguments):
        raise error

    monkeypatch.setattr("kvpass.cli.plan.run", fail)
    assert run_kvpass(capsys, "plan", "a") == (status, "", f"kvpass: error: {message}\n")
    for arguments in (["plan", "a", "--debug"], ["--debug", "plan", "a"]):
        found, _, err = run_kvpass(capsys, *arguments)
        assert found == status and "Traceback" in err and "in fail" in err


@pytest.mark.parametrize(
    ("closed", "arguments", "status", "message"),
    [
        (0, ["chat"], 2, "standard input is closed"),
        (0, ["generate", "--prompts", "-"], 2, "standard input is closed"),
        (0, ["generate", "--prompt", "w1", "--max-tokens", 2], 0, "2 tokens"),
        (1, ["generate", "--prompt", "w1"], 2, "standard output is closed"),
        (2, ["generate", "--prompt", "w1", "--max-tokens", 2], 0, ""),
        (2, ["generate", "--prompt", ""], 2, ""),
    ],
)
def test_a_closed_standard_stream(talker, closed, arguments, status, message):
    done = run_tool("kvpass", *arguments, talker, preexec_fn=lambda: os.close(closed))
    assert done.returncode == status and message in done.stderr and done.stderr.count("\n") <= 1
    assert len(done.stdout.split()) == (0 if status else 2)


@pytest.mark.parametrize(
    "path", ["~nobody-of-this-name/a", "/" + "a" * 300, "/caf\udce9", "/a\0b", "/dev/null"]
)
def test_odd_paths_are_refused(tiny, path):
    for call in (kvpass.load, kvpass.plan, kvpass.export_model):
        with pytest.raises(kvpass.KVPassError):
            call(path)
    if not path.startswith("~"):
        with pytest.raises(kvpass.KVPassError):
            kvpass.export_model(tiny(), path)


def test_output_to_a_full_disk(talker, capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", full)
        status = main(["generate", str(talker), "--prompt", "w1", "--max-tokens", "2"])
    assert (status, capsys.readouterr().err) == (2, "kvpass: error: No space left on device\n")


def test_output_in_a_script_that_the_terminal_lacks(monkeypatch):
    monkeypatch.setattr("kvpass.cli.plan.run", lambda arguments: print("é日") or 0)
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert main(["plan", "a"]) == 0 and terminal.buffer.getvalue() == b"\xe9\\u65e5\n"
