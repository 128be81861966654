"""An artifact's module, loaded on IREE's CPU devices."""

import threading
from collections.abc import Sequence
from pathlib import Path

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import create_hal_driver
from iree.runtime.flags import parse_flags

from kvpass.artifact.host import host_cores, host_cpu_features, host_machine
from kvpass.artifact.manifest import MODULE_FILE, PARAMETER_SCOPE, WEIGHTS_FILE, Manifest, Target, check_files
from kvpass.errors import KVPassError

MAX_THREADS_PER_DEVICE = 64  # IREE's own limit
_SPIN_MICROSECONDS = 200

# A driver reads its worker count from flags that the whole process shares.
_FLAGS_LOCK = threading.Lock()


def _check_host(target: Target) -> None:
    if target.machine != host_machine():
        raise KVPassError(
            f"the artifact is for {target.machine}, not {host_machine()}; export the model on this host"
        )
    if missing := sorted(set(target.cpu_features) - host_cpu_features()):
        raise KVPassError(
            f"the artifact needs {', '.join(missing)}, which this CPU lacks; export it here, or with --arch portable"
        )


def _create_devices(count: int, threads: int | None) -> list[rt.HalDevice]:
    """Each from a driver of its own, because the devices of one driver share its workers."""
    if threads is None:
        threads = min(max(host_cores(), count), count * MAX_THREADS_PER_DEVICE)
    if (
        isinstance(threads, bool)
        or not isinstance(threads, int)
        or not 1 <= threads <= count * MAX_THREADS_PER_DEVICE
    ):
        raise KVPassError(
            f"--threads must be a whole number from 1 to {count * MAX_THREADS_PER_DEVICE}, not {threads!r}"
        )
    workers = max(threads // count, 1)
    # Spinning saves a wake-up at each step, but steals time from other workers when cores are short.
    spin = _SPIN_MICROSECONDS if workers * count <= host_cores() else 0
    with _FLAGS_LOCK:
        parse_flags(f"--task_topology_group_count={workers}", f"--task_worker_spin_us={spin}")
        return [create_hal_driver("local-task").create_default_device() for _ in range(count)]


class Engine:
    def __init__(self, folder: Path, manifest: Manifest, threads: int | None) -> None:
        _check_host(manifest.target)
        check_files(folder, manifest, [MODULE_FILE, WEIGHTS_FILE])
        self._devices = _create_devices(manifest.interface.devices, threads)
        try:
            instance, weights = rt.VmInstance(), rt.ParameterIndex()
            weights.load(str(folder / WEIGHTS_FILE))
            self._module = rt.VmModule.copy_buffer(instance, (folder / MODULE_FILE).read_bytes())
            parameters = rt.create_io_parameters_module(instance, weights.create_provider(PARAMETER_SCOPE))
            hal = rt.create_hal_module(instance, devices=self._devices)
            self._context = rt.VmContext(instance, [parameters, hal, self._module])
        except (RuntimeError, ValueError, IndexError, OSError) as error:
            raise KVPassError(f"IREE cannot load {folder}: {_reason(error)}") from error
        self._forward = self._module.lookup_function("forward")
        self._logit_count = manifest.interface.logit_count

    def cache_bytes(self) -> list[int]:
        results = rt.VmVariantList(len(self._devices))
        self._context.invoke(self._module.lookup_function("cache_bytes"), rt.VmVariantList(0), results)
        return [results.get_variant(device) for device in range(len(results))]

    def forward(self, *lists: Sequence[int]) -> np.ndarray:
        """The module's `forward`: tokens, slots, indices, positions and rows give [rows, vocabulary] logits."""
        device, arguments, results = self._devices[0], rt.VmVariantList(len(lists)), rt.VmVariantList(1)
        for values in lists:
            view = device.allocator.allocate_buffer_copy(
                rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE,
                rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING,
                device,
                np.array(values, np.int64),
                rt.HalElementType.INT_64,
            )
            arguments.push_ref(view)
        try:
            self._context.invoke(self._forward, arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise KVPassError(f"the module failed: {_reason(error)}") from error
        mapped = results.get_as_object(0, rt.HalBufferView).map()
        return np.array(mapped.asarray([len(lists[-1]), self._logit_count], np.dtype(np.float32)))

    def close(self) -> None:
        """In this order: workers that outlive their buffers can crash the process."""
        del self._forward, self._context, self._module, self._devices


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
