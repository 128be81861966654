"""The kernels under AddressSanitizer and UBSan."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.sanitizers import sanitized_environment

pytestmark = pytest.mark.full

TESTS = Path(__file__).parent


def test_the_kernels_tests_pass():
    command = [sys.executable, "-m", "pytest", "--quiet", "--capture=sys", TESTS / "kernels"]
    done = subprocess.run(command, env=sanitized_environment(), capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-2000:] + done.stderr[:6000]
    library = (TESTS.parent / "build" / "sanitized" / "lib" / "libportable.so").read_bytes()
    assert b"__asan_report" in library and b"__ubsan_handle" in library
