"""The GPUs that a module can be built for."""

import logging
import re
from dataclasses import dataclass

from kvpass.errors import KVPassError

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
class Gpu:
    target: str
    name: str

    @property
    def converts_f16(self) -> bool:
        """Elsewhere we convert with integers, as IREE's f16 is silently wrong on some Vulkan devices."""
        return self.target in ("cuda", "hip")

    @property
    def flags(self) -> list[str]:
        own = {
            "vulkan": [],
            "cuda": [f"--iree-cuda-target={self.name}"],
            "hip": [f"--iree-rocm-target={self.name}"],
            "metal": ["--iree-metal-compile-to-metallib=false"],  # as source, which needs no Apple tools here
        }
        # Our kernels take each binding from its start, so IREE must not merge them and pass offsets.
        return [*own[self.target], "--iree-scheduling-optimize-bindings=false"]


def _stand_in(target: str, name: str) -> str | None:
    if target == "vulkan" and re.fullmatch(_VULKAN_FAMILIES, name):
        return "generic"
    card = re.fullmatch(r"sm_(\d{2,3})[af]?", name) if target == "cuda" else None
    built = [int(each.removeprefix("sm_")) for each in _CHOICES["cuda"]]
    if card and int(card[1]) in (*_LATER_CUDA_CARDS, *built):
        return f"sm_{max(each for each in built if each <= int(card[1]))}"
    return None


def find_gpu(target: str, name: str | None) -> Gpu:
    choices = _CHOICES[target]
    if name is None or name in choices:
        return Gpu(target, name or choices[0])
    if (nearest := _stand_in(target, name)) is None:
        raise KVPassError(f"--arch for {target} must be one of {', '.join(sorted(choices))}, not {name!r}")
    log.warning("there is no %s build for %s; building for %s, which runs on it", target, name, nearest)
    return Gpu(target, nearest)
