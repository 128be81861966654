"""An artifact on its devices: one method for each of the module's entry points."""

import ctypes
import sys
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from kvpass.artifact.integrity import check_files
from kvpass.artifact.iree_runtime import rt
from kvpass.artifact.manifest import MODULE_FILE, WEIGHTS_FILE, Manifest
from kvpass.artifact.ranks import OUTPUT_HEAD
from kvpass.artifact.vision import ENCODER, VISION_FILE, VISION_MODULE_FILE, VISION_WEIGHTS_FILE
from kvpass.cache_spec import table_stride
from kvpass.cache_types import STORAGE
from kvpass.errors import KVPassError
from kvpass.runtime.arguments import ImageToken
from kvpass.runtime.device.batch import Batch, Inputs, argmax_if_finite, is_step
from kvpass.runtime.device.failures import Failures
from kvpass.runtime.device.gpus import Gpus
from kvpass.runtime.device.module import RECORD_STEP, Module, open_files
from kvpass.runtime.device.requirements import check_buffer_sizes, check_host
from kvpass.runtime.device.sizes import Sizes
from kvpass.runtime.device.stages import MicroBatch, Stages
from kvpass.runtime.device.step_arguments import StepArguments
from kvpass.runtime.device.step_graph import StepGraph
from kvpass.runtime.device.transfers import Transfers
from kvpass.runtime.device.workers import Workers, call_as_batch_task

_SUBMIT = "submit"  # `forward_embeddings` without the wait, in a module whose devices are pipeline stages
_F32, _I64 = np.dtype(np.float32), np.dtype(np.int64)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _guarded(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Refuses a closed engine, makes its GPU current, and clears the locals of a traceback's frames.

    Those could hold a buffer, and one that is freed after its device crashes the process.
    """

    @wraps(method)
    def guarded(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if getattr(arguments[0], "is_closed", False):  # while this thread waited for the lock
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

    return guarded


class Engine:
    """It reads or maps its files at once, so nothing that happens to the folder later matters."""

    @_guarded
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
        self._step: StepArguments | None = None
        self._graph: StepGraph | None = None
        self._tower: Module | None = None  # loaded with the first image
        self._module = cast(Module, None)
        self._transfers = cast(Transfers, None)
        self._devices: list[Any] = []
        self._gpus: Gpus | None = None

        has_tower = VISION_FILE in manifest.files
        tower_files = (VISION_MODULE_FILE, VISION_WEIGHTS_FILE)
        check_files(folder, manifest, [*reversed(files), *tower_files * has_tower])
        check_buffer_sizes(manifest, sizes)
        self._manifest, self._failures = manifest, Failures(folder, manifest, sizes)
        self._stride = table_stride(manifest.pools, sizes.context)
        self._logit_count, self._width = manifest.interface.logit_count, manifest.interface.embedding_width
        self._tower_files = open_files(self._failures, *tower_files) if has_tower else None

        if manifest.target.is_host:
            check_host(folder, manifest, uris)
            workers = Workers(manifest.shares, threads)
            self._devices = workers.devices
        else:
            workers, self._gpus = None, Gpus(manifest.target.name, manifest.interface.devices, uris)
            self._devices = self._gpus.devices
            try:
                self._gpus.try_allocating(manifest, sizes.pages)
            except (RuntimeError, ValueError) as error:
                raise self._failures.refusal("IREE cannot allocate memory on the device", error) from error
        self._transfers = Transfers(self._devices, self._gpus, folder)

        opened = open_files(self._failures, *files, sizes)
        before_loading()
        self._module = Module(opened, self._devices, self._gpus, self._failures)
        self.stages = Stages(manifest) if _SUBMIT in self._module.functions else None
        if workers:
            workers.pin()
            self._step = StepArguments(self._transfers)
        if self._gpus and RECORD_STEP in self._module.functions and not manifest.is_distributed:
            self._graph = StepGraph(self._module, self._gpus, self._logit_count)

    def run(self, batch: Batch, greedy: bool) -> np.ndarray:
        """Gives the wanted logits; if `greedy`, only the best token of each."""
        if self.stages and len(batch.tokens) > 1 and len(parts := self.stages.cut(batch.inputs)) > 1:
            return batch.wanted_of(self._overlap(parts, greedy))
        return batch.wanted_of((self.greedy_tokens if greedy else self.forward)(batch.inputs))

    @_guarded
    def forward(self, inputs: Inputs) -> np.ndarray:
        """[rows, vocabulary] logits."""
        if self._graph and is_step(inputs):
            return self._graph.logits(inputs)
        return self._transfers.download(self._run(inputs), [len(inputs.rows), self._logit_count], _F32)

    @_guarded
    def greedy_tokens(self, inputs: Inputs) -> np.ndarray:
        """Each row's, or -1 if its logits are not numbers."""
        if self._graph and is_step(inputs):
            return self._graph.token(inputs)
        if self._gpus and is_step(inputs):
            results = self._module.call("step", *self._transfers.upload_i64(inputs))
            return self._transfers.download(results, [1], _I64, at=1)
        return self._argmax(self._run(inputs), len(inputs.rows))

    @_guarded
    def forward_without_result(self, inputs: Inputs) -> None:
        """On a rank that gets none."""
        self._run(inputs)

    @_guarded
    def hidden_states(self, inputs: Inputs) -> np.ndarray:
        """As `forward`, on the rank of the last pipeline stage."""
        results = self._run(inputs)
        return self._transfers.download(results, list(results.get_as_object(0, rt.HalBufferView).shape), _F32)

    @property
    def has_output_head(self) -> bool:
        return OUTPUT_HEAD in self._module.functions

    @_guarded
    def output_head(self, hidden: np.ndarray, greedy: bool) -> np.ndarray:
        """On the rank of the first pipeline stage."""
        results = self._module.call(OUTPUT_HEAD, self._transfers.upload(hidden, rt.HalElementType.FLOAT_32))
        logits = self._transfers.download(results, [len(hidden), self._logit_count], _F32)
        # On the host: a GPU module's `greedy_tokens` takes only what `forward` gives.
        return argmax_if_finite(logits) if greedy else logits

    @_guarded
    def encode_tile(self, pixels: np.ndarray, tokens: int) -> np.ndarray:
        """Runs the vision tower, on the first device."""
        assert self._tower_files
        self._tower = self._tower or Module(self._tower_files, self._devices[:1], self._gpus, self._failures)
        tile = np.ascontiguousarray(pixels[None], np.float32)
        results = self._tower.call(ENCODER, self._transfers.upload(tile, rt.HalElementType.FLOAT_32))
        return self._transfers.download(results, [tokens, self._width], _F32)

    @_guarded
    def cache_bytes(self) -> list[int]:
        results = self._module.call("cache_bytes")
        return [results.get_variant(device) for device in range(len(results))]

    @_guarded
    def read_page(self, number: int, page: int) -> np.ndarray:
        """Of that tensor of the manifest's `paged`."""
        tensor = self._manifest.paged[number]
        name, count = ("read_pages", [1]) if self._manifest.has_pages else ("read_cache", [])
        results = self._module.call(name, number, page, *count)
        return self._transfers.download(
            results, [tensor.elements], STORAGE[tensor.dtype], device=tensor.device
        )

    @_guarded
    def write_page(self, number: int, page: int, elements: np.ndarray) -> None:
        buffer = self._transfers.upload(elements.view(np.uint8), None, self._manifest.paged[number].device)
        name, count = ("write_pages", [1]) if self._manifest.has_pages else ("write_cache", [])
        self._module.call(name, number, page, *count, buffer)

    def copy_page(self, pool: int, source: int, destination: int) -> None:
        for number, tensor in enumerate(self._manifest.caches):
            if tensor.pool == pool:
                self.write_page(number, destination, self.read_page(number, source))

    @_guarded
    def write_table(self, slot: int, pages: list[list[int]]) -> None:
        """The slot's page numbers, in each pool."""
        entries = np.zeros((len(pages), self._stride), np.int32)
        for row, numbers in zip(entries, pages, strict=True):
            row[: len(numbers)] = numbers
        devices = range(len(self._devices))
        views = [self._transfers.upload(entries.ravel(), rt.HalElementType.INT_32, each) for each in devices]
        self._module.call("write_table", slot, *views)

    def _run(self, inputs: Inputs) -> Any:
        if self._step and is_step(inputs):
            return self._module.invoke("forward", self._step.fill(inputs))
        if ImageToken in map(type, inputs.tokens):
            embeddings = self._embed(inputs.tokens)
            return self._module.call(
                "forward_embeddings", embeddings, *self._transfers.upload_i64(inputs[1:])
            )
        return self._module.call("forward", *self._transfers.upload_i64(inputs))

    def _embed(self, tokens: Sequence[int]) -> Any:
        results = self._module.call("embed", *self._transfers.upload_i64([tokens]))
        if ImageToken not in map(type, tokens):
            return results.get_as_object(0, rt.HalBufferView)
        rows = self._transfers.download(results, [len(tokens), self._width], _F32)
        for row, token in zip(rows, tokens, strict=True):
            if isinstance(token, ImageToken):
                row[: len(token.embedding)] = token.embedding
        return self._transfers.upload(rows, rt.HalElementType.FLOAT_32)

    def _argmax(self, results: Any, rows: int) -> np.ndarray:
        if self._gpus:
            tokens = self._module.call("greedy_tokens", results.get_as_object(0, rt.HalBufferView))
            return self._transfers.download(tokens, [rows], _I64)
        return argmax_if_finite(self._transfers.map(results, [rows, self._logit_count], _F32))

    @_guarded
    def _overlap(self, parts: list[MicroBatch], greedy: bool) -> np.ndarray:
        """Submits each without waiting for the one before, but no more than keep the stages busy."""
        assert self.stages
        found = []
        queued: deque[tuple[Any, Any, int]] = deque()

        def collect() -> None:
            done, results, rows = queued[0]
            call_as_batch_task(done.wait)
            queued.popleft()
            if rows and greedy:
                found.append(self._argmax(results, rows))
            elif rows:
                found.append(self._transfers.download(results, [rows, self._logit_count], _F32))

        # First, as the first stage's queue will not be free again.
        embedded = [self._embed(part.inputs.tokens) for part in parts]
        try:
            for (inputs, rows), embeddings in zip(parts, embedded, strict=True):
                if len(queued) > self.stages.count:
                    collect()
                done = rt.HalFence.create_at(self._devices[0].create_semaphore(0), 1)
                results = self._module.call(
                    _SUBMIT, embeddings, *self._transfers.upload_i64(inputs[1:]), done
                )
                queued.append((done, results, rows))
            while queued:
                collect()
        except (RuntimeError, ValueError) as error:
            raise self._failures.refusal("the module failed", error) from error
        finally:  # after an interrupt too, no work may outlast the call: its pages will be given away
            for done, _, _ in queued:
                with suppress(RuntimeError, ValueError):
                    done.wait()
        return np.concatenate(found)

    def close(self) -> None:
        """In this order: a buffer that outlives its device can crash the process."""
        self.is_closed = True
        if self._gpus:
            self._gpus.select()
        del self._step, self._graph, self._tower, self._module, self._transfers, self._devices
        del self._gpus, self._tower_files

    def leak(self) -> None:
        """For a forked process, where freeing the devices would wait for workers that are not there."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(self))))
