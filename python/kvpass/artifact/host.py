"""What this machine's CPU offers, to choose a target for it or to refuse an artifact made for another."""

import math
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def host_machine() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def features_in(cpuinfo: Iterable[str]) -> frozenset[str]:
    line = next((line for line in cpuinfo if line.startswith(("flags", "Features", "isa"))), "")
    listed = line.partition(":")[2].strip()
    if not line.startswith("isa"):
        return frozenset(listed.split())
    letters, *others = listed.removeprefix("rv64").split("_")  # RISC-V's, as in rv64imafdc_zba_zbb
    return frozenset([*letters, *others])


@cache
def host_cpu_features() -> frozenset[str]:
    """As Linux names them; none where they cannot be read."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return features_in(lines)
    except OSError:
        return frozenset()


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


def _quotas(root: Path) -> Iterator[float]:
    """The CPUs that this process's cgroup allows, and each one above it, in either version of cgroups."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                quota, period = " ".join((mount / folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


def default_threads(root: Path = Path("/")) -> int:
    """One for each core, within a container's quota: more would be throttled, and stall the others."""
    quotas: list[float] = []
    with suppress(OSError):
        quotas = list(_quotas(root))
    return math.ceil(min([len(host_cores()), *quotas]))
