"""Where one call of a CPU module spends its time, by IREE's own profiler."""

import re
import subprocess
import tempfile
from collections import Counter
from importlib.resources import files
from pathlib import Path

from kvpass.artifact.flag_files import call_flags
from kvpass.artifact.manifest import Manifest
from kvpass.errors import KVPassError
from kvpass.targets.kernels.abi import KERNELS

_ROW = re.compile(r"^ +host_execute (\w+) +count=\d+ total=([\d.]+) (ns|us|ms|s)\b", re.MULTILINE)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_KERNEL = re.compile(rf"({'|'.join(KERNELS)})_\d+(?:_(\w+))?")


def shares_by_kernel(folder: Path, manifest: Manifest, indices: range, threads: int) -> dict[str, float]:
    """The profiler has no Python interface, so this loads the artifact again in IREE's own tool."""
    tool = files("iree._runtime_libs").joinpath("iree-benchmark-module")
    options = [
        "--print_device_statistics",
        f"--task_topology_group_count={threads}",
        "--benchmark_min_time=0.3s",
    ]
    # The devices write to one table that has no lock, so several take turns on one thread.
    driver = "local-task" if manifest.interface.devices == 1 else "local-sync"
    with tempfile.NamedTemporaryFile("w") as flags:
        print(call_flags(manifest.interface, driver, indices), file=flags, flush=True)
        done = subprocess.run(
            [str(tool), f"--flagfile={flags.name}", *options], cwd=folder, capture_output=True, text=True
        )
    seconds: Counter[str] = Counter()
    for name, amount, unit in _ROW.findall(done.stdout + done.stderr):
        kernel = _KERNEL.fullmatch(name)
        label = " ".join(filter(None, kernel.groups())) if kernel else "generated code"
        label = "pack_inputs" if label.startswith("pack_inputs") else label
        seconds[label] += float(amount) * _SECONDS[unit]  # type: ignore[assignment]
    if done.returncode or not seconds.total():
        raise KVPassError(f"IREE's profiler gave no figures: {' '.join(done.stderr.split())[-200:]}")
    return {label: each / seconds.total() for label, each in seconds.items()}
