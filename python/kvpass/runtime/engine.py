"""An artifact's module, loaded on IREE's CPU devices."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.artifact.manifest import MODULE_FILE, PARAMETER_SCOPE, WEIGHTS_FILE, Manifest, Target, check_files
from kvpass.errors import KVPassError
from kvpass.runtime.workers import Workers, waking_politely


def _check_host(target: Target) -> None:
    if target.machine != host_machine():
        raise KVPassError(f"the artifact is for {target.machine}, not {host_machine()}; export it here")
    if missing := sorted(set(target.cpu_features) - host_cpu_features()):
        raise KVPassError(f"the artifact needs {', '.join(missing)}, which this CPU lacks; export it here")


class Engine:
    def __init__(self, folder: Path, manifest: Manifest, threads: int | None) -> None:
        _check_host(manifest.target)
        check_files(folder, manifest, [MODULE_FILE, WEIGHTS_FILE])
        workers = Workers(manifest.interface.devices, threads)
        self._devices = workers.devices
        try:
            instance, weights = rt.VmInstance(), rt.ParameterIndex()
            weights.load(str(folder / WEIGHTS_FILE))
            self._module = rt.VmModule.copy_buffer(instance, (folder / MODULE_FILE).read_bytes())
            parameters = rt.create_io_parameters_module(instance, weights.create_provider(PARAMETER_SCOPE))
            hal = rt.create_hal_module(instance, devices=self._devices)
            self._context = rt.VmContext(instance, [parameters, hal, self._module])
        except (RuntimeError, ValueError, IndexError, OSError) as error:
            raise KVPassError(f"IREE cannot load {folder}: {_reason(error)}") from error
        workers.pin()
        self._forward = self._module.lookup_function("forward")
        self._logit_count = manifest.interface.logit_count

    def cache_bytes(self) -> list[int]:
        results = self._call(self._module.lookup_function("cache_bytes"))
        return [results.get_variant(device) for device in range(len(results))]

    def forward(self, *lists: Sequence[int]) -> np.ndarray:
        """Tokens, slots, indices, positions and rows give [rows, vocabulary] logits."""
        views = [self._upload(np.array(values, np.int64), rt.HalElementType.INT_64) for values in lists]
        return _download(self._call(self._forward, *views), [len(lists[-1]), self._logit_count], np.float32)

    def read_cache(self, number: int, slot: int, elements: int, dtype: np.dtype) -> np.ndarray:
        return _download(
            self._call(self._module.lookup_function("read_cache"), number, slot), [elements], dtype
        )

    def write_cache(self, number: int, slot: int, device: int, elements: np.ndarray) -> None:
        buffer = self._upload(elements.view(np.uint8), None, device)
        self._call(self._module.lookup_function("write_cache"), number, slot, buffer)

    def _upload(self, array: np.ndarray, element_type: Any, device: int = 0) -> Any:
        """A buffer view, or without an `element_type` a bare buffer."""
        return self._devices[device].allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE,
            rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING,
            self._devices[device],
            array,
            element_type,
        )

    def _call(self, function: Any, *values: Any) -> Any:
        arguments, results = rt.VmVariantList(len(values)), rt.VmVariantList(1)
        for value in values:
            (arguments.push_int if isinstance(value, int) else arguments.push_ref)(value)
        try:
            with waking_politely():
                self._context.invoke(function, arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise KVPassError(f"the module failed: {_reason(error)}") from error
        return results

    def close(self) -> None:
        """In this order: workers that outlive their buffers can crash the process."""
        del self._forward, self._context, self._module, self._devices


def _download(results: Any, shape: list[int], dtype: Any) -> np.ndarray:
    return np.array(results.get_as_object(0, rt.HalBufferView).map().asarray(shape, np.dtype(dtype)))


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
