"""What `--target`, `--arch` and `--iree-flag` choose."""

from collections.abc import Sequence

from kvpass.errors import KVPassError
from kvpass.targets.cpu.target import find_architecture
from kvpass.targets.cuda.target import find_cuda
from kvpass.targets.iree_flags import IreeFlag, check_flags
from kvpass.targets.portable_gpu.target import GPU_TARGETS, find_gpu
from kvpass.targets.target import Target

TARGETS = ("cpu", *GPU_TARGETS)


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
    if target == "cpu":
        return find_architecture(arch)
    return find_cuda(arch) if target == "cuda" else find_gpu(target, arch)
