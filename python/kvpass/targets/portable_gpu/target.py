"""The portable GPU target, and the GPUs that it builds for."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from kvpass.artifact.manifest import Interface, TargetDescription
from kvpass.errors import KVPassError
from kvpass.targets.iree_flags import IreeFlag
from kvpass.targets.kernels.abi import LARGEST_BUFFER
from kvpass.targets.target import Target

if TYPE_CHECKING:
    from iree.compiler import ir

    from kvpass.targets.kernels.dispatch import Entry

log = logging.getLogger(__name__)

# The first of each is the default. Vulkan's is the least that any driver offers: a module for a named GPU
# assumes its subgroup size, and is silently wrong on another.
_CHOICES = {
    "vulkan": ("generic",),
    "cuda": ("sm_80", "sm_70", "sm_75", "sm_86", "sm_89", "sm_120"),
    "hip": (
        "gfx942",
        "gfx90a",
        "gfx950",
        "gfx1030",
        "gfx1100",
        "gfx1101",
        "gfx1102",
        "gfx1151",
        "gfx1200",
        "gfx1201",
    ),
    "metal": ("generic",),
}
GPU_TARGETS = tuple(_CHOICES)

# A CUDA module holds PTX, which the driver compiles for the same or any later card.
_LATER_CUDA_CARDS = (72, 87, 90, 100, 101, 103, 110, 121)
_VULKAN_FAMILIES = (
    r"rdna[1-4]|cdna[1-4]|gfx[0-9a-f]{3,4}|pascal|volta|turing|ampere|ada|sm_\d{2,3}|valhall[1-4]?|adreno"
)


@dataclass(frozen=True)
class GpuTarget(Target):
    name: str
    arch: str
    user_flags: tuple[IreeFlag, ...] = ()

    step_function = "step"
    divides_keys = counts_workers = reads_bf12 = widens_weights = False

    @property
    def description(self) -> TargetDescription:
        # IREE's other drivers name a device by an id that differs from host to host.
        uri = f"{self.name}://{{}}" if self.name in ("cuda", "hip") else self.name
        return TargetDescription(self.name, self.arch, "", [], uri, self.largest_buffer)

    @property
    def largest_buffer(self) -> int:
        """The kernels count words in 32 bits. Only CUDA's addresses are known to have more."""
        return 2**34 if self.name == "cuda" else LARGEST_BUFFER

    @property
    def hal_device(self) -> str:
        return self.name

    @property
    def kernels_name(self) -> str:
        return self.name

    @property
    def converts_f16(self) -> bool:
        """Elsewhere we convert with integers, as IREE's f16 is silently wrong on some Vulkan devices."""
        return self.name in ("cuda", "hip")

    def with_flags(self, flags: tuple[IreeFlag, ...]) -> Target:
        return replace(self, user_flags=flags)

    def uses_kernels(self, no_kernels: bool) -> bool:
        if no_kernels:
            log.info("a GPU module has no C kernels, so --no-kernels changes nothing")
        return True

    def define_kernels(self, module: ir.Operation, name: str, entries: Sequence[Entry]) -> None:
        from kvpass.targets.portable_gpu.executable import check_weights, define_kernels

        check_weights(entries, self.largest_buffer)
        define_kernels(module, name, entries, self.converts_f16)

    def check_generated_code(self, module: ir.Operation) -> None:
        from kvpass.targets.portable_gpu.executable import check_generated_code

        check_generated_code(module)

    def decoder_calls(self, module: ir.Operation, interface: Interface, values: dict[str, Any]) -> str:
        from kvpass.targets.portable_gpu.entry_points import decoder_calls

        return decoder_calls(module, interface, values, self.converts_f16)

    def stream_passes(self) -> list[Any]:
        from kvpass.targets.cuda.place_transfers import PlaceTransfers

        return [PlaceTransfers()] if self.name == "cuda" else []

    def hal_passes(self, devices: int) -> list[Any]:
        from kvpass.targets.cuda.await_other_cards import AwaitOtherCards
        from kvpass.targets.cuda.record_step import RecordStep
        from kvpass.targets.cuda.select_contexts import SelectContexts

        if self.name != "cuda":
            return []
        return [RecordStep()] if devices == 1 else [SelectContexts(), AwaitOtherCards()]

    @property
    def flags(self) -> list[str]:
        own = {
            "vulkan": [],
            "cuda": [f"--iree-cuda-target={self.arch}"],
            "hip": [f"--iree-rocm-target={self.arch}"],
            "metal": ["--iree-metal-compile-to-metallib=false"],  # as source, which needs no Apple tools here
        }
        # Our kernels take each binding from its start, so IREE must not merge them and pass offsets.
        return [*own[self.name], "--iree-scheduling-optimize-bindings=false"]


def _stand_in(target: str, name: str) -> str | None:
    if target == "vulkan" and re.fullmatch(_VULKAN_FAMILIES, name):
        return "generic"
    card = re.fullmatch(r"sm_(\d{2,3})[af]?", name) if target == "cuda" else None
    built = [int(each.removeprefix("sm_")) for each in _CHOICES["cuda"]]
    if card and int(card[1]) in (*_LATER_CUDA_CARDS, *built):
        return f"sm_{max(each for each in built if each <= int(card[1]))}"
    return None


def find_gpu(target: str, name: str | None) -> GpuTarget:
    choices = _CHOICES[target]
    if name is None or name in choices:
        return GpuTarget(target, name or choices[0])
    if (nearest := _stand_in(target, name)) is None:
        raise KVPassError(f"--arch for {target} must be one of {', '.join(sorted(choices))}, not {name!r}")
    log.warning("there is no %s build for %s; building for %s, which runs on it", target, name, nearest)
    return GpuTarget(target, nearest)
