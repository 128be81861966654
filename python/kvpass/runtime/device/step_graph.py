"""A decode step as one launch of a CUDA graph, which the pass `record-step` has put into the module."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvpass.runtime.device.gpus import Gpus

_RECORD, _LAUNCH = "record_step", "launch_step"
_LISTS, _LIST_STRIDE = 5, 8  # each list's number starts 64 bytes of its own
_LOGITS, _TOKEN = range(2)  # the step's results

_Call = Callable[..., Any]  # the engine's; it is not kept, as a cycle would change the order of freeing


def has_step_graph(module: Any) -> bool:
    return _RECORD in module.function_names


class StepGraph:
    """A graph copies the numbers in, runs the step and copies one result back. Its buffers stay mapped."""

    def __init__(self, module: Any, call: _Call, gpus: Gpus, logit_count: int) -> None:
        self._launch = module.lookup_function(_LAUNCH)
        lists = gpus.host_buffer(0, _LISTS * _LIST_STRIDE * 8)
        self._numbers = lists.map().asarray([_LISTS, _LIST_STRIDE], np.dtype(np.int64))[:, 0]
        self._graphs = []
        for result, count, dtype in ((_LOGITS, logit_count, np.float32), (_TOKEN, 1, np.int64)):
            buffer = gpus.host_buffer(0, count * np.dtype(dtype).itemsize)
            recorded = call(module.lookup_function(_RECORD), lists, result, buffer)
            self._graphs.append((recorded.get_as_ref(0), buffer.map().asarray([count], np.dtype(dtype))))

    def logits(self, call: _Call, lists: Sequence[Sequence[int]]) -> np.ndarray:
        return self._run(call, _LOGITS, lists)[None]

    def token(self, call: _Call, lists: Sequence[Sequence[int]]) -> np.ndarray:
        return self._run(call, _TOKEN, lists)

    def _run(self, call: _Call, result: int, lists: Sequence[Sequence[int]]) -> np.ndarray:
        commands, values = self._graphs[result]
        self._numbers[:] = [number for (number,) in lists]
        call(self._launch, commands)
        return values.copy()
