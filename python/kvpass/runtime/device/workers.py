"""IREE's CPU devices, and how their threads share the cores."""

import errno
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from kvpass.artifact.host import default_threads, host_cores
from kvpass.artifact.iree_runtime import rt
from kvpass.runtime.arguments import whole_number

MAX_THREADS_PER_DEVICE = 255  # IREE counts a dispatch's workers in one byte
_SPIN_MICROSECONDS = 100

# A driver reads its worker count from flags that the whole process shares.
_FLAGS_LOCK = threading.Lock()
_THREADS = Path("/proc/self/task")

# Any other OSError, such as a TimeoutError, comes from a signal handler and belongs to the caller.
_SCHEDULER_REFUSALS = {errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOENT, errno.ESRCH}


def _thread_ids() -> set[int]:
    return {int(path.name) for path in _THREADS.iterdir()} if _THREADS.is_dir() else set()


def threads_by_shares(total: int, shares: Sequence[int]) -> list[int]:
    """At least one each. Every further thread goes to the device with the largest share per thread."""
    counts = [1] * len(shares)
    for _ in range(min(total, len(shares) * MAX_THREADS_PER_DEVICE) - len(shares)):
        free = (device for device, count in enumerate(counts) if count < MAX_THREADS_PER_DEVICE)
        counts[max(free, key=lambda device: shares[device] / counts[device])] += 1
    return counts


class Workers:
    """Each device has a driver of its own, because the devices of one driver share its workers."""

    def __init__(self, shares: Sequence[int], threads: int | None) -> None:
        devices = len(shares)
        self._cores, usable, most = host_cores(), default_threads(), devices * MAX_THREADS_PER_DEVICE
        total = min(usable, most) if threads is None else whole_number(threads, "--threads", 1, most)
        # Devices wait for each other twice a layer, and waking takes longer than most of those waits.
        spin = _SPIN_MICROSECONDS if 1 < devices <= total <= usable else 0
        self.devices: list[rt.HalDevice] = []
        with _FLAGS_LOCK:
            before = _thread_ids()
            for own in threads_by_shares(total, shares):
                rt.parse_flags(f"--task_topology_group_count={own}", f"--task_worker_spin_us={spin}")
                self.devices.append(rt.create_hal_driver("local-task").create_default_device())
            self._new_threads = sorted(_thread_ids() - before)

    def pin(self) -> None:
        """Gives each worker a core, if they fill the host. Call it once they have named themselves.

        A worker is woken while the calling thread still runs, so Linux often queues it behind another
        worker, for milliseconds. Fewer workers are left free, so that two processes do not pick one core.
        """
        try:
            named = [(each, (_THREADS / str(each) / "comm").read_text()) for each in self._new_threads]
            workers = [each for each, name in named if name.startswith("iree-worker")]
            if len(workers) == len(self._cores):
                for worker, core in zip(workers, self._cores, strict=True):
                    os.sched_setaffinity(worker, core)
        except OSError as error:
            if error.errno not in _SCHEDULER_REFUSALS:
                raise


def call_as_batch_task(call: Callable[..., object], *arguments: object) -> None:
    """Makes the call under SCHED_BATCH, so that this thread does not preempt the worker that wakes it.

    If it did, it would spin inside IREE until that worker finished waking it: a scheduler tick later.
    """
    changed = False
    try:
        try:
            if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_OTHER:
                priority = os.sched_param(0)
                changed = True  # first, as an interrupt may come right after any call
                os.sched_setscheduler(0, os.SCHED_BATCH, priority)
        except OSError as error:
            if error.errno not in _SCHEDULER_REFUSALS:
                raise
            changed = False
        call(*arguments)
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, priority)
