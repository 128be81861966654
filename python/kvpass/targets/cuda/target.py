"""The CUDA target. From sm_80 on it has kernels of its own, and the portable ones take the rest."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.cuda.linear import Projection, takes_weights
from kvpass.targets.cuda.ptx import ptx_file
from kvpass.targets.portable_gpu.target import GpuTarget

if TYPE_CHECKING:
    from iree.compiler import ir

    from kvpass.ir.pass_manager import Pass
    from kvpass.targets.kernels.dispatch import Entry

log = logging.getLogger(__name__)

# A module holds PTX, which the driver compiles for the same or any later card.
_LATER_CARDS = (72, 87, 90, 100, 101, 103, 110, 121)


def _capability(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


class CudaTarget(GpuTarget):
    """With the portable kernels alone."""

    name = "cuda"
    architectures = ("sm_80", "sm_70", "sm_75", "sm_86", "sm_89", "sm_120")
    has_collectives = converts_f16 = numbers_devices = True
    largest_buffer = 2**34  # the kernels count words in 32 bits, and CUDA's addresses have more

    @classmethod
    def for_arch(cls, arch: str | None) -> GpuTarget:
        portable = super().for_arch(arch)
        if _capability(portable.arch) < 80:
            return portable
        if ptx_file() is None:
            log.warning("this installation has only the portable kernels for CUDA, so the model will be slow")
            return portable
        return TensorCoreTarget(portable.arch)

    @classmethod
    def stand_in_for(cls, arch: str) -> str | None:
        card, built = re.fullmatch(r"sm_(\d{2,3})[af]?", arch), list(map(_capability, cls.architectures))
        if card is None or int(card[1]) not in (*_LATER_CARDS, *built):
            return None
        return f"sm_{max(each for each in built if each <= int(card[1]))}"

    @property
    def flags(self) -> list[str]:
        return [f"--iree-cuda-target={self.arch}", *super().flags]

    def passes_after(self, phase: str | None, devices: int) -> list[Pass]:
        from kvpass.targets.cuda.await_other_cards import AwaitOtherCards
        from kvpass.targets.cuda.place_transfers import PlaceTransfers
        from kvpass.targets.cuda.record_step import RecordStep
        from kvpass.targets.cuda.select_contexts import SelectContexts

        if phase == "stream":
            return [PlaceTransfers()]
        if phase == "hal":
            return [RecordStep()] if devices == 1 else [SelectContexts(), AwaitOtherCards()]
        return super().passes_after(phase, devices)


class TensorCoreTarget(CudaTarget):
    """With the kernels of lib/cuda."""

    splits_kv = reads_slabs = True

    @property
    def kernel_object(self) -> Path | None:
        return ptx_file()

    @property
    def fastest_arithmetic(self) -> Arithmetic:
        return Arithmetic(floats="bf16")

    def packed_input_bytes(self, constants: Mapping[str, float]) -> int:
        return Projection(constants).packed_input_bytes if takes_weights(constants) else 0

    def define_kernels(self, module: ir.Operation, name: str, entries: Sequence[Entry]) -> None:
        from kvpass.targets.cuda.executable import link_kernels

        if others := link_kernels(module, name, entries):
            log.info("portable kernels, not CUDA's own, run %s", ", ".join(each.name for each in others))
            super().define_kernels(module, name, others)
