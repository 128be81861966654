"""What this machine's CPU offers, to choose a target for it or to refuse an artifact made for another."""

import os
import platform
from functools import cache
from pathlib import Path


def host_machine() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def host_cpu_features() -> frozenset[str]:
    """As Linux names them; none where they cannot be read."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return frozenset()
    return frozenset(listed.partition(":")[2].split())


def host_cores() -> list[set[int]]:
    """The physical cores that this process may use, each as its logical CPUs."""
    try:
        cores: dict[str, set[int]] = {}
        for cpu in sorted(os.sched_getaffinity(0)):
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), set()).add(cpu)
    except (OSError, AttributeError):
        return [{cpu} for cpu in range(os.cpu_count() or 1)]
    return list(cores.values())
