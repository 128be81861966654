"""A decode step as one launch of a CUDA graph, which the pass `record-step` has put into the module."""

import numpy as np

from kvpass.runtime.device.batch import Inputs
from kvpass.runtime.device.gpus import Gpus
from kvpass.runtime.device.module import RECORD_STEP, Module

_INPUTS, _INPUT_STRIDE = len(Inputs._fields), 8  # each input's one i64 is aligned to 64 bytes
_LOGITS, _TOKEN = range(2)  # the step's results


class StepGraph:
    """A graph copies the inputs in, runs the step and copies one result back. Its buffers stay mapped."""

    def __init__(self, module: Module, gpus: Gpus, logit_count: int) -> None:
        inputs = gpus.host_buffer(0, _INPUTS * _INPUT_STRIDE * 8)
        self._numbers = inputs.map().asarray([_INPUTS, _INPUT_STRIDE], np.dtype(np.int64))[:, 0]
        self._graphs = []
        for result, count, dtype in ((_LOGITS, logit_count, np.float32), (_TOKEN, 1, np.int64)):
            buffer = gpus.host_buffer(0, count * np.dtype(dtype).itemsize)
            recorded = module.call(RECORD_STEP, inputs, result, buffer)
            self._graphs.append((recorded.get_as_ref(0), buffer.map().asarray([count], np.dtype(dtype))))
        self._module = module  # last, so that it is freed after the buffers

    def logits(self, inputs: Inputs) -> np.ndarray:
        return self._run(_LOGITS, inputs)[None]

    def token(self, inputs: Inputs) -> np.ndarray:
        return self._run(_TOKEN, inputs)

    def _run(self, result: int, inputs: Inputs) -> np.ndarray:
        commands, values = self._graphs[result]
        self._numbers[:] = [number for (number,) in inputs]
        self._module.call("launch_step", commands)
        return values.copy()
