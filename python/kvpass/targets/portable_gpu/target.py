"""What the GPU targets share, and those that have only the portable kernels."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from kvpass.artifact.manifest_parts import Interface, TargetDescription
from kvpass.errors import KVPassError
from kvpass.targets.iree_flags import IreeFlag
from kvpass.targets.kernels.abi import LARGEST_BUFFER
from kvpass.targets.target import Target

if TYPE_CHECKING:
    from iree.compiler import ir

    from kvpass.ir.pass_manager import Pass
    from kvpass.targets.kernels.dispatch import Entry

log = logging.getLogger(__name__)

_VULKAN_FAMILIES = (
    r"rdna[1-4]|cdna[1-4]|gfx[0-9a-f]{3,4}|pascal|volta|turing|ampere|ada|sm_\d{2,3}|valhall[1-4]?|adreno"
)


@dataclass(frozen=True)
class GpuTarget(Target):
    arch: str
    user_flags: tuple[IreeFlag, ...] = ()

    architectures: ClassVar[tuple[str, ...]] = ("generic",)  # the first is the default
    # Otherwise the kernels convert with integers, as IREE's f16 is silently wrong on some Vulkan devices.
    converts_f16: ClassVar[bool] = False
    # Otherwise IREE's driver names a device by an id that differs from host to host.
    numbers_devices: ClassVar[bool] = False
    largest_buffer: ClassVar[int] = LARGEST_BUFFER

    step_function = "step"
    has_collectives = splits_kv = counts_workers = reads_bf12 = widens_weights = False

    @classmethod
    def for_arch(cls, arch: str | None) -> GpuTarget:
        if arch is None or arch in cls.architectures:
            return cls(arch or cls.architectures[0])
        if (nearest := cls.stand_in_for(arch)) is None:
            known = ", ".join(sorted(cls.architectures))
            raise KVPassError(f"--arch for {cls.name} must be one of {known}, not {arch!r}")
        log.warning("there is no %s build for %s; building for %s, which runs on it", cls.name, arch, nearest)
        return cls(nearest)

    @classmethod
    def stand_in_for(cls, arch: str) -> str | None:
        """One of `architectures` whose modules run on that GPU."""
        return None

    @property
    def description(self) -> TargetDescription:
        uri = f"{self.name}://{{}}" if self.numbers_devices else self.name
        return TargetDescription(self.name, self.arch, "", [], uri, self.largest_buffer)

    @property
    def hal_device(self) -> str:
        return self.name

    @property
    def kernels_name(self) -> str:
        return self.name

    @property
    def flags(self) -> list[str]:
        # Our kernels take each binding from its start, so IREE must not merge them and pass offsets.
        return ["--iree-scheduling-optimize-bindings=false"]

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

    def exchange_lowering(self) -> Pass:
        from kvpass.targets.portable_gpu.lower_collectives import LowerCollectives

        return LowerCollectives()

    def passes_after(self, phase: str | None, devices: int) -> list[Pass]:
        from kvpass.targets.iree_passes.copy_gathered_slices import CopyGatheredSlices

        return [CopyGatheredSlices()] if phase is None else []


class VulkanTarget(GpuTarget):
    """Only `generic`: a module for a named GPU assumes its subgroup size, and is silently wrong on others."""

    name = "vulkan"

    @classmethod
    def stand_in_for(cls, arch: str) -> str | None:
        return "generic" if re.fullmatch(_VULKAN_FAMILIES, arch) else None


class HipTarget(GpuTarget):
    name = "hip"
    architectures = (
        *("gfx942", "gfx90a", "gfx950", "gfx1030"),
        *("gfx1100", "gfx1101", "gfx1102", "gfx1151", "gfx1200", "gfx1201"),
    )
    has_collectives = converts_f16 = numbers_devices = True

    @property
    def flags(self) -> list[str]:
        return [f"--iree-rocm-target={self.arch}", *super().flags]


class MetalTarget(GpuTarget):
    name = "metal"

    @property
    def flags(self) -> list[str]:
        # As source, which needs no Apple tools here.
        return ["--iree-metal-compile-to-metallib=false", *super().flags]
