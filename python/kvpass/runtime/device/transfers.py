"""Copies arrays to the devices' buffers and back."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvpass.artifact.iree_runtime import rt
from kvpass.errors import KVPassError
from kvpass.runtime.device.gpus import Gpus


class Transfers:
    def __init__(self, devices: list[Any], gpus: Gpus | None, folder: Path) -> None:
        self._devices, self._gpus, self._folder = devices, gpus, folder

    def upload(self, array: np.ndarray, element_type: Any, device: int = 0) -> Any:
        """A buffer view, or without an `element_type` a bare buffer."""
        return self._devices[device].allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE,
            rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING,
            self._devices[device],
            array,
            element_type,
        )

    def upload_i64(self, lists: Sequence[Sequence[int]]) -> list[Any]:
        return [self.upload(np.array(values, np.int64), rt.HalElementType.INT_64) for values in lists]

    def download(
        self, results: Any, shape: list[int], dtype: np.dtype, *, at: int = 0, device: int = 0
    ) -> np.ndarray:
        return self.map(results, shape, dtype, at, device).copy()

    def map(
        self, results: Any, shape: list[int], dtype: np.dtype, at: int = 0, device: int = 0
    ) -> np.ndarray:
        """A call's result `at`. The array holds a device's buffer, so it must not leave the engine."""
        view = results.get_as_object(at, rt.HalBufferView)
        if view.byte_length != math.prod(shape) * dtype.itemsize:  # IREE would read past its end
            raise KVPassError(
                f"the manifest in {self._folder} does not fit its module; export the model again"
            )
        if self._gpus:  # its memory may not be mappable
            source, on = view.get_buffer(), self._devices[device]
            view, copied = self._gpus.host_buffer(device, source.byte_length()), on.create_semaphore(0)
            on.queue_copy(source, view, [], [(copied, 1)])
            rt.HalFence.create_at(copied, 1).wait()
        return view.map().asarray(shape, dtype)
