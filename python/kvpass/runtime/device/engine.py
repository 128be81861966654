"""An artifact's module, loaded on its devices."""

import ctypes
import math
import re
import sys
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.artifact.integrity import check_files, export_command, way_to_a_module
from kvpass.artifact.iree_runtime import rt
from kvpass.artifact.manifest import MODULE_FILE, PARAMETER_SCOPE, SIZES_PARAMETER, WEIGHTS_FILE, Manifest
from kvpass.artifact.ranks import OUTPUT_HEAD
from kvpass.artifact.vision import ENCODER, VISION_FILE, VISION_MODULE_FILE, VISION_WEIGHTS_FILE
from kvpass.cache_spec import bytes_per_device, table_stride
from kvpass.cache_types import STORAGE
from kvpass.errors import KVPassError, one_line
from kvpass.runtime.arguments import ImageToken
from kvpass.runtime.device.batch import Batch
from kvpass.runtime.device.gpus import Gpus
from kvpass.runtime.device.sizes import Sizes
from kvpass.runtime.device.stages import MicroBatch, Stages
from kvpass.runtime.device.step_graph import StepGraph, has_step_graph
from kvpass.runtime.device.workers import Workers, wake_politely

_LISTS = 5  # that `forward` takes
_SUBMIT = "submit"  # `forward_embeddings` without the wait, in a module whose devices are stages
_F32, _I64 = np.dtype(np.float32), np.dtype(np.int64)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _contained(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps IREE's objects out of tracebacks. A buffer that is freed after its device crashes the process."""

    @wraps(method)
    def contained(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if getattr(arguments[0], "is_closed", False):  # while this thread waited for its turn
            raise KVPassError("the model is closed")
        callers_own = sys.exception()
        try:
            if gpus := getattr(arguments[0], "_gpus", None):
                gpus.select()
            return method(*arguments, **keywords)
        except BaseException as error:
            link: BaseException | None = error
            while link is not None and link is not callers_own:
                traceback.clear_frames(link.__traceback__)
                link = link.__context__
            raise

    return contained


def _check_host(folder: Path, manifest: Manifest, uris: Sequence[str]) -> None:
    target = manifest.target
    way_out = f"export it here: {export_command(folder, manifest, without=('arch',))}"
    if uris:
        raise KVPassError(
            "--device picks GPUs, but the artifact is for a CPU; --threads says how much of it to use"
        )
    if target.machine != host_machine():
        raise KVPassError(f"the artifact is for {target.machine}, not {host_machine()}; {way_out}")
    if missing := sorted(set(target.cpu_features) - host_cpu_features()):
        raise KVPassError(f"the artifact needs {', '.join(missing)}, which this CPU lacks; {way_out}")


def _check_buffers(manifest: Manifest, sizes: Sizes) -> None:
    largest = max(each.byte_size * sizes.pages[each.pool] for each in manifest.paged)
    if 0 < manifest.target.largest_buffer <= largest:
        raise KVPassError(
            f"a layer's cache takes {largest / 2**30:.1f} GiB, which this target's kernels cannot reach; "
            "give a smaller --context, --max-sequences or --cache-memory, or export with more --devices"
        )


def _is_step(lists: Sequence[Sequence[int]]) -> bool:
    return len(lists[0]) == len(lists[-1]) == 1 and not isinstance(lists[0][0], ImageToken)


def _best_of(logits: np.ndarray) -> np.ndarray:
    """Each row's greedy token, or -1 if its logits are not numbers."""
    tokens: np.ndarray = logits.argmax(-1)
    for row in range(len(tokens)):
        if not math.isfinite(logits.item(row, tokens.item(row))):  # argmax stops at a NaN
            tokens[row] = -1
    return tokens


def _variants(values: Sequence[Any]) -> Any:
    variants = rt.VmVariantList(len(values))
    for value in values:
        (variants.push_int if isinstance(value, int) else variants.push_ref)(value)
    return variants


class _ModuleFiles(NamedTuple):
    name: str
    code: bytes
    weights: Any  # IREE's index, which has mapped their file


class _StepArguments:
    """Lists of one number each, written in place.

    A step leaves none of the interpreter in the CPU's caches, so what runs between two is ten times as slow.
    """

    def __init__(self, views: list[Any]) -> None:
        self._variants = _variants(views)
        self._numbers = [memoryview(view.map().asarray([1], _I64)) for view in views]

    def holding(self, lists: Sequence[Sequence[int]]) -> Any:
        for number, (value,) in zip(self._numbers, lists, strict=True):
            number[0] = value
        return self._variants


class Engine:
    """It reads or maps its files at once, so nothing that happens to the folder later matters."""

    @_contained
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        sizes: Sizes,
        threads: int | None,
        uris: Sequence[str],
        files: tuple[str, str] = (MODULE_FILE, WEIGHTS_FILE),
        before_loading: Callable[[], None] = lambda: None,
    ) -> None:
        # In the order in which they must be freed, also if the engine is dropped half made.
        self._step: _StepArguments | None = None
        self._graph: StepGraph | None = None
        self._tower: Any = None
        self._forward: Any = None
        self._context: Any = None
        self._module: Any = None
        self._devices: list[Any] = []
        self._gpus: Gpus | None = None
        tower_files = [VISION_MODULE_FILE, VISION_WEIGHTS_FILE] if VISION_FILE in manifest.files else []
        check_files(folder, manifest, [*reversed(files), *tower_files])
        self._folder, self._manifest, self._is_gpu = folder, manifest, not manifest.target.is_host
        self._sizes, self._stride = sizes, table_stride(manifest.pools, sizes.context)
        _check_buffers(manifest, sizes)
        self._tower_files = (
            self._open(VISION_MODULE_FILE, VISION_WEIGHTS_FILE) if tower_files else None
        )  # loaded with the first image
        if self._is_gpu:
            workers, self._gpus = None, Gpus(manifest.target.name, manifest.interface.devices, uris)
            self._devices = self._gpus.devices
            try:
                self._gpus.try_allocating(manifest, sizes.pages)
            except (RuntimeError, ValueError) as error:
                raise self._failure("IREE cannot allocate memory on the device", error) from error
        else:
            _check_host(folder, manifest, uris)
            workers = Workers(manifest.shares, threads)
            self._devices = workers.devices
        opened = self._open(*files, sizes)
        before_loading()
        self._module, self._context = self._load(opened, self._devices)
        self.stages = Stages(manifest) if _SUBMIT in self._module.function_names else None
        if workers:
            workers.pin()
        self._forward = self._module.lookup_function("forward")
        self._logit_count, self._width = manifest.interface.logit_count, manifest.interface.embedding_width
        self._step = None if self._is_gpu else _StepArguments(self._upload_lists([[0]] * _LISTS))
        if self._gpus and has_step_graph(self._module) and not manifest.is_distributed:
            self._graph = StepGraph(self._module, self._call, self._gpus, self._logit_count)

    @_contained
    def cache_bytes(self) -> list[int]:
        results = self._call(self._module.lookup_function("cache_bytes"))
        return [results.get_variant(device) for device in range(len(results))]

    def run(self, batch: Batch, greedy: bool) -> np.ndarray:
        """Gives the wanted logits; if `greedy`, only the best token of each."""
        if self.stages and len(batch.tokens) > 1 and len(parts := self.stages.cut(batch.lists)) > 1:
            return batch.wanted_of(self._overlap(parts, greedy))
        return batch.wanted_of((self.choose if greedy else self.forward)(*batch.lists))

    @_contained
    def forward(self, *lists: Sequence[int]) -> np.ndarray:
        """Tokens, slots, indices, positions and rows give [rows, vocabulary] logits."""
        if self._graph and _is_step(lists):
            return self._graph.logits(self._call, lists)
        return self._download(self._run(lists), [len(lists[-1]), self._logit_count], _F32)

    @_contained
    def choose(self, *lists: Sequence[int]) -> np.ndarray:
        """As `forward`, but gives each row's greedy token, or -1 if its logits are not numbers."""
        if self._graph and _is_step(lists):
            return self._graph.token(self._call, lists)
        if self._is_gpu and _is_step(lists):
            results = self._call(self._module.lookup_function("step"), *self._upload_lists(lists))
            return self._download(results, [1], _I64, at=1)
        return self._greedy_tokens(self._run(lists), len(lists[-1]))

    @_contained
    def take_part(self, *lists: Sequence[int]) -> None:
        """As `forward`, on a rank that gets no result."""
        self._run(lists)

    @_contained
    def hidden_states(self, *lists: Sequence[int]) -> np.ndarray:
        """As `forward`, on the last of ranks that are stages."""
        results = self._run(lists)
        return self._download(results, list(results.get_as_object(0, rt.HalBufferView).shape), _F32)

    @property
    def has_output_head(self) -> bool:
        return OUTPUT_HEAD in self._module.function_names

    @_contained
    def output_head(self, hidden: np.ndarray, greedy: bool) -> np.ndarray:
        """On the first of such ranks."""
        view = self._upload(hidden, rt.HalElementType.FLOAT_32)
        results = self._call(self._module.lookup_function(OUTPUT_HEAD), view)
        logits = self._download(results, [len(hidden), self._logit_count], _F32)
        return (
            _best_of(logits) if greedy else logits
        )  # a GPU's `greedy_tokens` takes only what `forward` gives

    @_contained
    def _overlap(self, parts: list[MicroBatch], greedy: bool) -> np.ndarray:
        """Queues each without waiting for the last, but no more than keep the stages busy."""
        assert self.stages
        submit, found = self._module.lookup_function(_SUBMIT), []
        queued: deque[tuple[Any, Any, MicroBatch]] = deque()

        def collect() -> None:
            done, results, part = queued[0]
            wake_politely(done.wait)
            queued.popleft()
            if part.kept:
                found.append(self._read(results, part.kept, greedy))

        # First, as the first stage's queue will not be free again.
        embedded = [self._embed(part.lists[0]) for part in parts]
        try:
            for part, embeddings in zip(parts, embedded, strict=True):
                if len(queued) > self.stages.count:
                    collect()
                done = rt.HalFence.create_at(self._devices[0].create_semaphore(0), 1)
                results = self._call(submit, embeddings, *self._upload_lists(part.lists[1:]), done)
                queued.append((done, results, part))
            while queued:
                collect()
        except (RuntimeError, ValueError) as error:
            raise self._failure("the module failed", error) from error
        finally:  # after an interrupt too, no work may outlast the call: its pages will be given away
            for done, _, _ in queued:
                with suppress(RuntimeError, ValueError):
                    done.wait()
        return np.concatenate(found)

    def _read(self, results: Any, rows: int, greedy: bool) -> np.ndarray:
        if greedy:
            return self._greedy_tokens(results, rows)
        return self._download(results, [rows, self._logit_count], _F32)

    def _greedy_tokens(self, results: Any, rows: int) -> np.ndarray:
        if self._is_gpu:
            view = results.get_as_object(0, rt.HalBufferView)
            return self._download(
                self._call(self._module.lookup_function("greedy_tokens"), view), [rows], _I64
            )
        return _best_of(self._map(results, [rows, self._logit_count], _F32))

    @_contained
    def encode_tile(self, pixels: np.ndarray, tokens: int) -> np.ndarray:
        """Runs the vision tower, on the first device."""
        assert self._tower_files
        module, context = self._tower = self._tower or self._load(self._tower_files, self._devices[:1])
        view = self._upload(np.ascontiguousarray(pixels[None], np.float32), rt.HalElementType.FLOAT_32)
        results = self._call(module.lookup_function(ENCODER), view, context=context)
        return self._download(results, [tokens, self._width], _F32)

    @_contained
    def read_page(self, number: int, page: int) -> np.ndarray:
        """Of that tensor of the manifest's `paged`."""
        tensor = self._manifest.paged[number]
        name, count = ("read_pages", [1]) if self._manifest.has_pages else ("read_cache", [])
        results = self._call(self._module.lookup_function(name), number, page, *count)
        return self._download(results, [tensor.elements], STORAGE[tensor.dtype], device=tensor.device)

    @_contained
    def write_page(self, number: int, page: int, elements: np.ndarray) -> None:
        buffer = self._upload(elements.view(np.uint8), None, self._manifest.paged[number].device)
        name, count = ("write_pages", [1]) if self._manifest.has_pages else ("write_cache", [])
        self._call(self._module.lookup_function(name), number, page, *count, buffer)

    def copy_page(self, pool: int, source: int, destination: int) -> None:
        for number, tensor in enumerate(self._manifest.caches):
            if tensor.pool == pool:
                self.write_page(number, destination, self.read_page(number, source))

    @_contained
    def write_table(self, slot: int, pages: list[list[int]]) -> None:
        """The slot's page numbers, in each pool."""
        entries = np.zeros((len(pages), self._stride), np.int32)
        for row, numbers in zip(entries, pages, strict=True):
            row[: len(numbers)] = numbers
        devices = range(len(self._devices))
        views = [self._upload(entries.ravel(), rt.HalElementType.INT_32, device) for device in devices]
        self._call(self._module.lookup_function("write_table"), slot, *views)

    def _run(self, lists: Sequence[Sequence[int]]) -> Any:
        if self._step and _is_step(lists):
            return self._invoke(self._context, self._forward, self._step.holding(lists))
        if ImageToken in map(type, lists[0]):
            function = self._module.lookup_function("forward_embeddings")
            return self._call(function, self._embed(lists[0]), *self._upload_lists(lists[1:]))
        return self._call(self._forward, *self._upload_lists(lists))

    def _open(self, module_file: str, weights_file: str, sizes: Sizes | None = None) -> _ModuleFiles:
        weights = rt.ParameterIndex()
        if sizes:  # first, as IREE takes the first of a name
            weights.add_buffer(SIZES_PARAMETER, np.array([sizes.slots, sizes.context, *sizes.pages], _I64))
        try:
            weights.load(str(self._folder / weights_file))
        except (RuntimeError, ValueError, IndexError, OSError) as error:
            way_out = f"; export the model again: {export_command(self._folder, self._manifest)}"
            raise self._failure(f"IREE cannot load {self._folder / weights_file}", error, way_out) from error
        return _ModuleFiles(module_file, (self._folder / module_file).read_bytes(), weights)

    def _load(self, files: _ModuleFiles, devices: list[Any]) -> tuple[Any, Any]:
        """The module, and the context that runs it."""
        instance = rt.VmInstance()
        try:
            module = rt.VmModule.copy_buffer(instance, files.code)
            provider = files.weights.create_provider(PARAMETER_SCOPE)
            parameters = rt.create_io_parameters_module(instance, provider)
            imports = self._gpus.imports() if self._gpus else []
            if self._gpus and has_step_graph(module):
                devices = [*devices, self._gpus.open_for_graphs()]
            hal = rt.create_hal_module(instance, devices=devices)
            return module, rt.VmContext(instance, [parameters, hal, *imports, module])
        except (RuntimeError, ValueError, IndexError, OSError) as error:
            built_by = self._manifest.tool_versions.get("iree-base-compiler")
            raise self._failure(
                f"IREE cannot load {self._folder / files.name}, which IREE {built_by} compiled",
                error,
                f"\nTo get one for this release, {way_to_a_module(self._folder, self._manifest)}",
            ) from error

    def _failure(self, what: str, error: Exception, way_out: str = "") -> KVPassError:
        if not re.search("RESOURCE_EXHAUSTED|OUT_OF_(DEVICE_|HOST_)?MEMORY|OutOfMemory", str(error)):
            return KVPassError(f"{what}: {one_line(error)}{way_out}")
        manifest = self._manifest
        cache = max(bytes_per_device(self._sizes.pages, manifest.page_bytes)) / 2**20
        weights = manifest.weight_bytes / manifest.interface.devices / 2**20
        return KVPassError(
            f"there is too little memory: the plan gives a device {cache:,.0f} MiB of cache "
            f"and about {weights:,.0f} MiB of weights; "
            "give a smaller --context, --max-sequences or --cache-memory, or export with more --devices"
        )

    def _download(
        self, results: Any, shape: list[int], dtype: np.dtype, *, at: int = 0, device: int = 0
    ) -> np.ndarray:
        return self._map(results, shape, dtype, at, device).copy()

    def _map(
        self, results: Any, shape: list[int], dtype: np.dtype, at: int = 0, device: int = 0
    ) -> np.ndarray:
        """The array holds a device's buffer, so it must not leave the engine."""
        view = results.get_as_object(at, rt.HalBufferView)
        if view.byte_length != math.prod(shape) * dtype.itemsize:  # IREE would read past its end
            raise KVPassError(
                f"the manifest in {self._folder} does not fit its module; export the model again"
            )
        if self._gpus:  # its memory may not be mapped
            source, on = view.get_buffer(), self._devices[device]
            view, copied = self._gpus.host_buffer(device, source.byte_length()), on.create_semaphore(0)
            on.queue_copy(source, view, [], [(copied, 1)])
            rt.HalFence.create_at(copied, 1).wait()
        return view.map().asarray(shape, dtype)

    def _embed(self, tokens: Sequence[int]) -> Any:
        results = self._call(self._module.lookup_function("embed"), *self._upload_lists([tokens]))
        if ImageToken not in map(type, tokens):
            return results.get_as_object(0, rt.HalBufferView)
        rows = self._download(results, [len(tokens), self._width], _F32)
        for row, token in zip(rows, tokens, strict=True):
            if isinstance(token, ImageToken):
                row[: len(token.embedding)] = token.embedding
        return self._upload(rows, rt.HalElementType.FLOAT_32)

    def _upload_lists(self, lists: Sequence[Sequence[int]]) -> list[Any]:
        return [self._upload(np.array(values, np.int64), rt.HalElementType.INT_64) for values in lists]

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
        return self._invoke(context or self._context, function, _variants(values))

    def _invoke(self, context: Any, function: Any, arguments: Any) -> Any:
        results = rt.VmVariantList(1)
        try:
            wake_politely(context.invoke, function, arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._failure("the module failed", error) from error
        return results

    def close(self) -> None:
        """In this order: workers that outlive their buffers can crash the process."""
        self.is_closed = True
        if self._gpus:
            self._gpus.select()
        del self._step, self._graph, self._tower, self._forward, self._context, self._module, self._devices
        del self._gpus, self._tower_files

    def abandon(self) -> None:
        """For a forked process, where freeing the devices would wait for workers that are not there."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(self))))
