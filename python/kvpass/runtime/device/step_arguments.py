"""A CPU's decode step reuses its arguments: Python runs cache-cold between steps, at a tenth of its speed."""

from typing import Any

import numpy as np

from kvpass.runtime.device.batch import Inputs
from kvpass.runtime.device.module import variant_list
from kvpass.runtime.device.transfers import Transfers


class StepArguments:
    """A buffer of one number for each input, which is written in place."""

    def __init__(self, transfers: Transfers) -> None:
        views = transfers.upload_i64([[0]] * len(Inputs._fields))
        self._variants = variant_list(views)
        self._numbers = [memoryview(view.map().asarray([1], np.dtype(np.int64))) for view in views]

    def fill(self, inputs: Inputs) -> Any:
        for number, (value,) in zip(self._numbers, inputs, strict=True):
            number[0] = value
        return self._variants
