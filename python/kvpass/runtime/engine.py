"""An artifact's module, loaded on IREE's CPU devices."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.artifact.manifest import MODULE_FILE, PARAMETER_SCOPE, WEIGHTS_FILE, Manifest, Target, check_files
from kvpass.artifact.vision import ENCODER, VISION_MODULE_FILE, VISION_WEIGHTS_FILE
from kvpass.errors import KVPassError
from kvpass.runtime.arguments import ImageToken
from kvpass.runtime.workers import Workers, waking_politely


def _check_host(target: Target) -> None:
    if target.machine != host_machine():
        raise KVPassError(f"the artifact is for {target.machine}, not {host_machine()}; export it here")
    if missing := sorted(set(target.cpu_features) - host_cpu_features()):
        raise KVPassError(f"the artifact needs {', '.join(missing)}, which this CPU lacks; export it here")


def _load(module_file: Path, weights_file: Path, devices: list[Any]) -> tuple[Any, Any]:
    """The module, and the context that runs it."""
    try:
        instance, weights = rt.VmInstance(), rt.ParameterIndex()
        weights.load(str(weights_file))
        module = rt.VmModule.copy_buffer(instance, module_file.read_bytes())
        parameters = rt.create_io_parameters_module(instance, weights.create_provider(PARAMETER_SCOPE))
        return module, rt.VmContext(
            instance, [parameters, rt.create_hal_module(instance, devices=devices), module]
        )
    except (RuntimeError, ValueError, IndexError, OSError) as error:
        raise KVPassError(f"IREE cannot load {module_file.parent}: {_reason(error)}") from error


class Engine:
    def __init__(self, folder: Path, manifest: Manifest, threads: int | None) -> None:
        _check_host(manifest.target)
        check_files(folder, manifest, [MODULE_FILE, WEIGHTS_FILE])
        workers = Workers(manifest.interface.devices, threads)
        self._folder, self._devices = folder, workers.devices
        self._module, self._context = _load(folder / MODULE_FILE, folder / WEIGHTS_FILE, self._devices)
        self._tower: tuple[Any, Any] | None = None  # loaded with the first image
        workers.pin()
        self._forward = self._module.lookup_function("forward")
        self._logit_count, self._width = manifest.interface.logit_count, manifest.interface.embedding_width

    def cache_bytes(self) -> list[int]:
        results = self._call(self._module.lookup_function("cache_bytes"))
        return [results.get_variant(device) for device in range(len(results))]

    def forward(self, *lists: Sequence[int]) -> np.ndarray:
        """Tokens, slots, indices, positions and rows give [rows, vocabulary] logits."""
        views = [self._upload(np.array(values, np.int64), rt.HalElementType.INT_64) for values in lists]
        function = self._forward
        if ImageToken in map(type, lists[0]):
            function, views[0] = (
                self._module.lookup_function("forward_embeddings"),
                self._embed(lists[0], views[0]),
            )
        return _download(self._call(function, *views), [len(lists[-1]), self._logit_count], np.float32)

    def encode_tile(self, pixels: np.ndarray, tokens: int) -> np.ndarray:
        """Runs the vision tower, on the first device."""
        files = self._folder / VISION_MODULE_FILE, self._folder / VISION_WEIGHTS_FILE
        module, context = self._tower = self._tower or _load(*files, self._devices[:1])
        view = self._upload(np.ascontiguousarray(pixels[None], np.float32), rt.HalElementType.FLOAT_32)
        results = self._call(module.lookup_function(ENCODER), view, context=context)
        return _download(results, [tokens, self._width], np.float32)

    def read_cache(self, number: int, slot: int, elements: int, dtype: np.dtype) -> np.ndarray:
        return _download(
            self._call(self._module.lookup_function("read_cache"), number, slot), [elements], dtype
        )

    def write_cache(self, number: int, slot: int, device: int, elements: np.ndarray) -> None:
        buffer = self._upload(elements.view(np.uint8), None, device)
        self._call(self._module.lookup_function("write_cache"), number, slot, buffer)

    def _embed(self, tokens: Sequence[int], view: Any) -> Any:
        rows = _download(
            self._call(self._module.lookup_function("embed"), view), [len(tokens), self._width], np.float32
        )
        for row, token in zip(rows, tokens, strict=True):
            if isinstance(token, ImageToken):
                row[:] = token.embedding
        return self._upload(rows, rt.HalElementType.FLOAT_32)

    def _upload(self, array: np.ndarray, element_type: Any, device: int = 0) -> Any:
        """A buffer view, or without an `element_type` a bare buffer."""
        return self._devices[device].allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE,
            rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING,
            self._devices[device],
            array,
            element_type,
        )

    def _call(self, function: Any, *values: Any, context: Any = None) -> Any:
        arguments, results = rt.VmVariantList(len(values)), rt.VmVariantList(1)
        for value in values:
            (arguments.push_int if isinstance(value, int) else arguments.push_ref)(value)
        try:
            with waking_politely():
                (context or self._context).invoke(function, arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise KVPassError(f"the module failed: {_reason(error)}") from error
        return results

    def close(self) -> None:
        """In this order: workers that outlive their buffers can crash the process."""
        del self._tower, self._forward, self._context, self._module, self._devices


def _download(results: Any, shape: list[int], dtype: Any) -> np.ndarray:
    return np.array(results.get_as_object(0, rt.HalBufferView).map().asarray(shape, np.dtype(dtype)))


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
