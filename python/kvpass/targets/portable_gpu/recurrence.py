"""The recurrent ops. A thread takes one lane, so neighbours read and write neighbouring floats."""

from functools import partial

from kvpass.ir.loops.recurrence import convolve_channel, lanes_of, scan_column
from kvpass.ir.loops.scalars import only_if
from kvpass.targets.portable_gpu.functions import activate
from kvpass.targets.portable_gpu.workgroup import THREADS, Workgroup


def convolve(group: Workgroup) -> None:
    with only_if((lane := group.x * THREADS + group.thread) < group.constants.channels):
        convolve_channel(group, lane, partial(activate, group.constants.activation))


def scan(group: Workgroup) -> None:
    with only_if((lane := group.x * THREADS + group.thread) < lanes_of(vars(group.constants))):
        scan_column(group, lane)
