"""The CPU target, and the instruction sets that it builds for."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.artifact.manifest import Interface, TargetDescription
from kvpass.errors import KVPassError
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.kernels.abi import DOTS, Dot, staged_row_bytes
from kvpass.targets.target import Target

if TYPE_CHECKING:
    from iree.compiler import ir

    from kvpass.targets.kernels.dispatch import Entry

log = logging.getLogger(__name__)

_X86_64_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_X86_64_V4 = (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class CpuTarget(Target):
    arch: str
    machine: str
    llvm_cpu: str
    features: tuple[str, ...]
    name: str = "cpu"

    step_function = "forward_one"
    divides_keys = counts_workers = reads_bf12 = widens_weights = True

    @property
    def description(self) -> TargetDescription:
        return TargetDescription(self.name, self.arch, self.machine, list(self.features), "local-task")

    @property
    def hal_device(self) -> str:
        return "local"

    @property
    def kernels_name(self) -> str:
        return self.arch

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
    def fastest_arithmetic(self) -> Arithmetic:
        if "asimddp" in self.features:
            return Arithmetic("bf16" if "bf16" in self.features else "f32", "f32", "int8", "int8")
        return Arithmetic("int16", "int16", "int8", "int8") if "avx2" in self.features else Arithmetic()

    def dot_for(self, dtype: str, codes: str) -> Dot:
        has_short_sums = "avx2" in self.features and "avx512_vnni" not in self.features
        return Dot.I8_SCALED if dtype == codes == "int8" and has_short_sums else DOTS[dtype]

    def staged_bytes(self, constants: Mapping[str, float]) -> int:
        return int(constants.get("choices", 1)) * staged_row_bytes(constants)

    @property
    def object_name(self) -> str:
        return f"{self.arch}.o"

    @property
    def kernel_object(self) -> Path | None:
        """None where the package was built without kernels."""
        found = files("kvpass").joinpath("targets", "cpu", "objects", self.object_name)
        return Path(str(found)) if found.is_file() else None

    def uses_kernels(self, no_kernels: bool) -> bool:
        if not no_kernels and self.kernel_object is None:
            log.warning("this installation has no %s kernels, so the model will be slow", self.arch)
        return not no_kernels and self.kernel_object is not None

    def define_kernels(self, module: ir.Operation, name: str, entries: Sequence[Entry]) -> None:
        from kvpass.targets.cpu.executable import define_kernels

        define_kernels(module, name, entries, self.executable_format, self.object_name)

    def check_generated_code(self, module: ir.Operation) -> None:
        """It is the kernels' reference."""

    def decoder_calls(self, module: ir.Operation, interface: Interface, values: dict[str, Any]) -> str:
        from kvpass.ir.symbols import render

        return render(__package__, "forward.mlir.j2", **values)


_BEST_FIRST = [
    CpuTarget("avx512vnni", "x86_64", "x86-64-v4", (*_X86_64_V4, "avx512_vnni")),
    CpuTarget("avx512", "x86_64", "x86-64-v4", _X86_64_V4),
    CpuTarget("avx2", "x86_64", "x86-64-v3", _X86_64_V3),
    CpuTarget("neoni8mm", "aarch64", "generic", ("fp", "asimd", "asimddp", "i8mm", "bf16")),
    CpuTarget("neondot", "aarch64", "generic", ("fp", "asimd", "asimddp")),
    CpuTarget("neon", "aarch64", "generic", ("fp", "asimd")),
    CpuTarget("portable", host_machine(), "generic", ()),
]
ARCHITECTURES = {each.arch: each for each in _BEST_FIRST}


def find_architecture(name: str | None) -> CpuTarget:
    """The named instruction set, or the best that this host runs."""
    choices = {each.arch: each for each in _BEST_FIRST if each.machine in (host_machine(), "aarch64")}
    if name is None:
        features = host_cpu_features()
        return next(each for each in choices.values() if features.issuperset(each.features))
    if name not in choices:
        raise KVPassError(f"--arch must be one of {', '.join(choices)}, not {name!r}")
    return choices[name]
