"""Builds the stand-in driver, once for each state of its sources. It needs only a C++20 compiler."""

import fcntl
import hashlib
import os
import platform
import subprocess
from pathlib import Path

_SOURCES = Path(__file__).resolve().parent
_FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wall"]
# Each folder is compiled as one file, and only as well as it needs: building takes longer than most tests.
_PARTS = {
    "driver": ["-O0"],
    "ptx": ["-O1"],
    "machine": ["-O2", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"],
}


def _digest(part: str) -> str:
    cpu = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in cpu if line.startswith(("flags", "Features"))), platform.machine())
    files = sorted([*_SOURCES.glob("*.h"), *(_SOURCES / part).iterdir()])
    inputs = [features, _FLAGS, _PARTS[part], *(each.read_bytes() for each in files)]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]


def _make(output: Path, arguments: list[str | Path], source: str = "") -> None:
    if not output.exists():
        unfinished = output.with_name("unfinished")
        command = [os.environ.get("CXX", "c++"), *arguments, "-o", unfinished]
        subprocess.run(command, input=source, text=True, check=True)
        unfinished.rename(output)


def build() -> Path:
    """Gives `libcuda.so.1`. The name `libcuda.so`, which many hosts lack, is apart in `link/` beside it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvpass-simulated-cuda"
    objects = {part: cache / f"{part}-{_digest(part)}.o" for part in _PARTS}
    library = cache / "-".join(each.stem for each in objects.values()) / "libcuda.so.1"
    link = library.parent / "link/libcuda.so"
    link.parent.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for part, output in objects.items():
            source = "".join(f'#include "{each}"\n' for each in sorted((_SOURCES / part).glob("*.cpp")))
            _make(output, [*_FLAGS, *_PARTS[part], "-c", "-x", "c++", "-"], source)
        _make(library, ["-shared", "-Wl,-soname,libcuda.so.1,-z,nodelete", *objects.values(), "-ldl"])
        if not link.is_symlink():
            link.symlink_to(f"../{library.name}")
    return library
