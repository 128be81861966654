"""The kernels' tests run a second time, in a process that has AddressSanitizer loaded."""

import os
import subprocess

IS_SANITIZED = "KVPASS_SANITIZE" in os.environ


def sanitized_environment():
    def path_of(library):
        return subprocess.check_output(["gcc", f"-print-file-name={library}"], text=True).strip()

    preloaded = f"{path_of('libasan.so')} {path_of('libstdc++.so')}"  # the second for torch's exceptions
    options = "detect_leaks=0:redzone=256"  # Python never frees everything
    return os.environ | {"KVPASS_SANITIZE": "1", "LD_PRELOAD": preloaded, "ASAN_OPTIONS": options}
