"""The instruction sets that a CPU module can be built for."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import ClassVar

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.errors import KVPassError
from kvpass.targets.kernels.abi import Products

_X86_64_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_X86_64_V4 = (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class Architecture:
    name: str
    machine: str
    llvm_cpu: str
    features: tuple[str, ...]
    target: ClassVar[str] = "cpu"

    @property
    def flags(self) -> list[str]:
        flags = [
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={self.machine}-unknown-unknown-eabi-elf",
            f"--iree-llvmcpu-target-cpu={self.llvm_cpu}",
            "--iree-llvmcpu-debug-symbols=false",
        ]
        if kernels := self.kernel_object:
            flags.append(f"--iree-hal-executable-object-search-path={kernels.parent}")
        return flags

    @property
    def executable_format(self) -> str:
        return f"embedded-elf-{'arm_64' if self.machine == 'aarch64' else self.machine}"

    @property
    def best_products(self) -> Products:
        if "avx512_vnni" in self.features:
            return Products.FUSED_PAIRS
        return Products.PAIRS if "avx2" in self.features else Products.FLOATS

    @property
    def object_name(self) -> str:
        return f"{self.name.removesuffix('vnni')}.o"  # a constant has the kernels use VNNI

    @property
    def kernel_object(self) -> Path | None:
        """None where the package was built without kernels."""
        found = files("kvpass").joinpath("targets", "cpu", "objects", self.object_name)
        return Path(str(found)) if found.is_file() else None


def find_architecture(name: str | None, has_integers: bool = False) -> Architecture:
    """The named instruction set, or the best that this host runs. Only integer weights gain by VNNI."""
    best_first = [
        Architecture("avx512vnni", "x86_64", "x86-64-v4", (*_X86_64_V4, "avx512_vnni")),
        Architecture("avx512", "x86_64", "x86-64-v4", _X86_64_V4),
        Architecture("avx2", "x86_64", "x86-64-v3", _X86_64_V3),
        Architecture("neon", "aarch64", "generic", ("fp", "asimd")),
        Architecture("portable", host_machine(), "generic", ()),
    ]
    choices = {each.name: each for each in best_first if each.machine in (host_machine(), "aarch64")}
    if name is None:
        features = host_cpu_features() - (set() if has_integers else {"avx512_vnni"})
        return next(each for each in choices.values() if features.issuperset(each.features))
    if name not in choices:
        raise KVPassError(f"--arch must be one of {', '.join(choices)}, not {name!r}")
    return choices[name]
