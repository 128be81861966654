"""Finds `iree-compile`, and asks it about itself."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path


def iree_compile() -> Path:
    from iree.compiler.tools.binaries import find_tool  # here, as choosing a target must not import it

    return Path(find_tool("iree-compile")).resolve()


def run_on_empty_module(flags: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """In a folder of its own, for whatever the flags write."""
    with tempfile.TemporaryDirectory(prefix="kvpass-") as folder:
        command = [str(iree_compile()), "-", *flags]
        return subprocess.run(
            command, input="module {}", capture_output=True, text=True, errors="replace", cwd=folder
        )


def reason_of(stderr: str, status: int) -> str:
    """Why it failed, in a line."""
    lines = stderr.splitlines()
    if about_flags := [line for line in lines if line.startswith("iree-compile: ")]:
        return " ".join(re.sub(r"^iree-compile: |\s+Try: .*", "", line) for line in about_flags[:2])[:300]
    errors = [line for line in lines if re.search(r"(?i)\berror\b:", line)]
    return next(iter(errors or [line for line in lines if "error" in line]), f"status {status}")[:300]
