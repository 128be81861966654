"""CUDA from sm_80 on. What its own kernels do not take goes to the portable ones."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.cuda.linear import Projection, takes_weights
from kvpass.targets.cuda.ptx import ptx_file
from kvpass.targets.portable_gpu.target import GpuTarget, find_gpu

if TYPE_CHECKING:
    from iree.compiler import ir

    from kvpass.targets.kernels.dispatch import Entry

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CudaTarget(GpuTarget):
    divides_keys = reads_slabs = True

    @property
    def kernel_object(self) -> Path | None:
        return ptx_file()

    @property
    def fastest_arithmetic(self) -> Arithmetic:
        return Arithmetic(floats="bf16")

    def staged_bytes(self, constants: Mapping[str, float]) -> int:
        return Projection(constants).staged_bytes if takes_weights(constants) else 0

    def define_kernels(self, module: ir.Operation, name: str, entries: Sequence[Entry]) -> None:
        from kvpass.targets.cuda.executable import link_kernels

        if others := link_kernels(module, name, entries):
            log.info("portable kernels, not CUDA's own, run %s", ", ".join(each.name for each in others))
            super().define_kernels(module, name, others)


def find_cuda(arch: str | None) -> GpuTarget:
    portable = find_gpu("cuda", arch)
    if int(portable.arch.removeprefix("sm_")) < 80:
        return portable
    if ptx_file() is None:
        log.warning("this installation has only the portable kernels for CUDA, so the model will be slow")
        return portable
    return CudaTarget(portable.name, portable.arch)
