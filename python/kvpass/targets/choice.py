"""What `--target` and `--arch` choose."""

from kvpass.errors import KVPassError
from kvpass.targets.cpu.target import find_architecture
from kvpass.targets.cuda.target import find_cuda
from kvpass.targets.portable_gpu.target import GPU_TARGETS, find_gpu
from kvpass.targets.target import Target

TARGETS = ("cpu", *GPU_TARGETS)


def find_target(target: object, arch: object) -> Target:
    if not isinstance(target, str) or target not in TARGETS:
        raise KVPassError(f"--target must be one of {', '.join(TARGETS)}, not {target!r}")
    if not isinstance(arch, str | None):
        raise KVPassError(f"--arch must be a name, not {arch!r}")
    if target == "cpu":
        return find_architecture(arch)
    return find_cuda(arch) if target == "cuda" else find_gpu(target, arch)
