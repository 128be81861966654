"""The recurrent ops. A thread takes one lane, so neighbours read and write neighbouring floats."""

from functools import partial

from kvpass.ir.loops.recurrence import convolve_channel, lanes_of, scan_column
from kvpass.ir.loops.scalars import if_then
from kvpass.targets.portable_gpu.functions import activate
from kvpass.targets.portable_gpu.workgroup import THREADS, Workgroup


def convolve(workgroup: Workgroup) -> None:
    with if_then((lane := workgroup.x * THREADS + workgroup.thread) < workgroup.constants.channels):
        convolve_channel(workgroup, lane, partial(activate, workgroup.constants.activation))


def scan(workgroup: Workgroup) -> None:
    with if_then((lane := workgroup.x * THREADS + workgroup.thread) < lanes_of(vars(workgroup.constants))):
        scan_column(workgroup, lane)
