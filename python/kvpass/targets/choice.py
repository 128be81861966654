"""What `--target` and `--arch` choose."""

from kvpass.errors import KVPassError
from kvpass.targets.cpu.architectures import Architecture, find_architecture
from kvpass.targets.gpu.architectures import GPU_TARGETS, Gpu, find_gpu

TARGETS = ("cpu", *GPU_TARGETS)

Hardware = Architecture | Gpu


def find_hardware(target: object, arch: object, has_integers: bool = False) -> Hardware:
    if not isinstance(target, str) or target not in TARGETS:
        raise KVPassError(f"--target must be one of {', '.join(TARGETS)}, not {target!r}")
    if not isinstance(arch, str | None):
        raise KVPassError(f"--arch must be a name, not {arch!r}")
    return find_architecture(arch, has_integers) if target == "cpu" else find_gpu(target, arch)
