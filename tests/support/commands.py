"""Runs the installed commands, and IREE's own."""

import subprocess
import sys
from pathlib import Path

from kvpass.cli.main import main


def run_tool(name, *arguments, **keywords):
    command = [Path(sys.executable).parent / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **keywords)


def run_kvpass(capsys, *arguments):
    """In this process, which has imported torch already: (status, stdout, stderr)."""
    capsys.readouterr()
    status = main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    if status:
        print(err, file=sys.stderr)  # for the report of a test that expected success
    return status, out, err
