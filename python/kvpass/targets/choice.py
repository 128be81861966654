"""What `--target`, `--arch` and `--iree-flag` choose."""

from collections.abc import Sequence

from kvpass.errors import KVPassError
from kvpass.targets.cpu.target import find_architecture
from kvpass.targets.cuda.target import CudaTarget
from kvpass.targets.iree_flags import IreeFlag, check_flags
from kvpass.targets.portable_gpu.target import GpuTarget, HipTarget, MetalTarget, VulkanTarget
from kvpass.targets.target import Target

_GPUS: dict[str, type[GpuTarget]] = {
    each.name: each for each in (VulkanTarget, CudaTarget, HipTarget, MetalTarget)
}
TARGETS = ("cpu", *_GPUS)
DISTRIBUTED_TARGETS = ("cpu", *(name for name, kind in _GPUS.items() if kind.has_collectives))


def find_target(target: object, arch: object, iree_flags: Sequence[str] = ()) -> Target:
    found, flags = _find(target, arch), tuple(map(IreeFlag, iree_flags))
    if not flags:
        return found
    check_flags(flags)
    return found.with_flags(flags)


def _find(target: object, arch: object) -> Target:
    if not isinstance(target, str) or target not in TARGETS:
        raise KVPassError(f"--target must be one of {', '.join(TARGETS)}, not {target!r}")
    if not isinstance(arch, str | None):
        raise KVPassError(f"--arch must be a name, not {arch!r}")
    return find_architecture(arch) if target == "cpu" else _GPUS[target].for_arch(arch)
