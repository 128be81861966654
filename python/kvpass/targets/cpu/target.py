"""The CPU target, and the instruction sets and CPUs that it builds for."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpass.artifact.host import host_cpu_features, host_machine
from kvpass.artifact.manifest_parts import Interface, TargetDescription
from kvpass.errors import KVPassError
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.cpu.named_cpus import (
    MACHINES,
    as_in_cpuinfo,
    cpu_flags,
    known_cpus,
    llvm_features,
    unlisted,
)
from kvpass.targets.iree_flags import IreeFlag
from kvpass.targets.kernels.abi import DOTS, Dot, packed_row_bytes
from kvpass.targets.target import Target

if TYPE_CHECKING:
    from iree.compiler import ir

    from kvpass.ir.pass_manager import Pass
    from kvpass.targets.kernels.dispatch import Entry

log = logging.getLogger(__name__)

_X86_64_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_X86_64_V4 = (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_RV64GC = "+m,+a,+f,+d,+c"  # what Linux needs; LLVM's generic CPU has integers alone


@dataclass(frozen=True)
class CpuTarget(Target):
    arch: str
    machine: str
    llvm_cpu: str
    features: tuple[str, ...]  # that the kernels need, as /proc/cpuinfo names them
    kernels: str  # their instruction set; empty if we have none for this CPU
    codegen_features: frozenset[str] = frozenset()  # that generated code needs besides
    llvm_features: str = ""  # added to the CPU's own, or taken from them
    user_flags: tuple[IreeFlag, ...] = ()
    name: str = "cpu"

    step_function = "forward_one"
    has_collectives = splits_kv = counts_workers = reads_bf12 = widens_weights = True
    unused_backends = ("cuda", "metal_spirv", "rocm", "vmvx", "vulkan_spirv")

    @property
    def description(self) -> TargetDescription:
        needed = [*self.features, *sorted(self.codegen_features.difference(self.features))]
        return TargetDescription(
            self.name, self.arch, self.machine, needed, "local-task", kernels=self.kernels
        )

    @property
    def hal_device(self) -> str:
        return "local"

    @property
    def kernels_name(self) -> str:
        return self.kernels

    @property
    def flags(self) -> list[str]:
        flags = [
            *cpu_flags(self.machine, self.llvm_cpu, self.llvm_features),
            "--iree-llvmcpu-debug-symbols=false",
        ]
        if self.machine == "riscv64" and "d" in self.codegen_features:
            flags.append("--iree-llvmcpu-target-abi=lp64d")
        if kernels := self.kernel_object:
            flags.append(f"--iree-hal-executable-object-search-path={kernels.parent}")
        return flags

    def with_flags(self, flags: tuple[IreeFlag, ...]) -> CpuTarget:
        if not (of_cpu := [each.text for each in flags if each.name.startswith("iree-llvmcpu-target-cpu")]):
            return replace(self, user_flags=flags)
        used = llvm_features([*cpu_flags(self.machine, self.llvm_cpu, self.llvm_features), *of_cpu])
        if used is None:
            raise KVPassError(
                f"IREE does not know that CPU or feature for {self.machine}: {' '.join(of_cpu)}"
            )
        return replace(self, user_flags=flags, codegen_features=frozenset(as_in_cpuinfo(self.machine, used)))

    @property
    def executable_format(self) -> str:
        return "embedded-elf-" + {"aarch64": "arm_64", "riscv64": "riscv_64"}.get(self.machine, self.machine)

    @property
    def fastest_arithmetic(self) -> Arithmetic:
        if "asimddp" in self.features:
            return Arithmetic("bf16" if "bf16" in self.features else "f32", "f32", "int8", "int8")
        return Arithmetic("int16", "int16", "int8", "int8") if "avx2" in self.features else Arithmetic()

    def dot_for(self, dtype: str, codes: str) -> Dot:
        has_short_sums = "avx2" in self.features and "avx512_vnni" not in self.features
        return Dot.I8_SCALED if dtype == codes == "int8" and has_short_sums else DOTS[dtype]

    def packed_input_bytes(self, constants: Mapping[str, float]) -> int:
        return int(constants.get("choices", 1)) * packed_row_bytes(constants)

    @property
    def object_name(self) -> str:
        return f"{self.kernels}.o"

    @property
    def kernel_object(self) -> Path | None:
        """None for a CPU that we have none for, or where the package was built without them."""
        found = files("kvpass").joinpath("targets", "cpu", "objects", self.object_name)
        return Path(str(found)) if found.is_file() else None

    def features_needed_by(self, kernels: str) -> Sequence[str]:
        return ARCHITECTURES[kernels].features if kernels in ARCHITECTURES else ()

    def uses_kernels(self, no_kernels: bool) -> bool:
        if not no_kernels and self.kernel_object is None:
            log.warning(
                "this installation has no kernels for %s, so the model runs as generated code, which is slow",
                self.arch,
            )
        return not no_kernels and self.kernel_object is not None

    def define_kernels(self, module: ir.Operation, name: str, entries: Sequence[Entry]) -> None:
        from kvpass.targets.cpu.executable import define_kernels

        define_kernels(module, name, entries, self.executable_format, self.object_name)

    def check_generated_code(self, module: ir.Operation) -> None:
        """It is the kernels' reference."""

    def decoder_calls(self, module: ir.Operation, interface: Interface, values: dict[str, Any]) -> str:
        from kvpass.ir.symbols import render

        return render(__package__, "forward.mlir.j2", **values)

    def exchange_lowering(self) -> Pass:
        from kvpass.targets.cpu.lower_exchanges import LowerExchanges

        return LowerExchanges()

    def passes_after(self, phase: str | None, devices: int) -> list[Pass]:
        from kvpass.targets.iree_passes.read_in_place import ReadInPlace
        from kvpass.targets.iree_passes.replay_batches import ReplayBatches

        # With two devices the copies are few, and not worth starting the compiler once more.
        if phase == "flow" and devices > 2:
            return [ReadInPlace()]
        return [ReplayBatches("embed"), ReplayBatches("forward_embeddings")] if phase == "hal" else []

    def passes_after_preallocation(self) -> list[Pass]:
        from kvpass.targets.iree_passes.replay_steps import ReplaySteps

        return [ReplaySteps(self.step_function)]

    def flags_until(self, phase: str | None) -> list[str]:
        from kvpass.targets.iree_passes.replay_batches import INDIRECT_COMMANDS

        return [INDIRECT_COMMANDS] if phase == "hal" else []


def _instruction_set(name: str, machine: str, llvm_cpu: str, features: tuple[str, ...]) -> CpuTarget:
    return CpuTarget(name, machine, llvm_cpu, features, kernels=name)


_BEST_FIRST = [
    _instruction_set("avx512vnni", "x86_64", "x86-64-v4", (*_X86_64_V4, "avx512_vnni")),
    _instruction_set("avx512", "x86_64", "x86-64-v4", _X86_64_V4),
    _instruction_set("avx2", "x86_64", "x86-64-v3", _X86_64_V3),
    _instruction_set("neoni8mm", "aarch64", "generic", ("fp", "asimd", "asimddp", "i8mm", "bf16")),
    _instruction_set("neondot", "aarch64", "generic", ("fp", "asimd", "asimddp")),
    _instruction_set("neon", "aarch64", "generic", ("fp", "asimd")),
    _instruction_set("portable", host_machine(), "generic", ()),
]
ARCHITECTURES = {each.arch: each for each in _BEST_FIRST}


def _best_kernels(machine: str, features: Set[str]) -> CpuTarget | None:
    return next(
        (each for each in _BEST_FIRST if each.machine == machine and features >= {*each.features}), None
    )


def _named_cpu(name: str, machine: str) -> CpuTarget:
    """With the best kernels that it runs."""
    cpu = "generic-rv64" if name == "riscv64" else name
    changes = _RV64GC if cpu == "generic-rv64" else ""
    if (used := llvm_features(cpu_flags(machine, cpu, changes))) is None:
        raise KVPassError(f"IREE cannot tell the features of {name}; give --arch another CPU")
    if left_out := unlisted(machine, used):
        changes = ",".join(f"-{each}" for each in left_out)
    needed = frozenset(as_in_cpuinfo(machine, used.difference(left_out)))
    best = _best_kernels(machine, needed)
    return CpuTarget(
        name, machine, cpu, best.features if best else (), best.kernels if best else "", needed, changes
    )


def find_architecture(name: str | None) -> CpuTarget:
    """One of our instruction sets or a CPU that IREE knows; by default, the best set that this host runs."""
    if name is None:
        return _best_kernels(host_machine(), host_cpu_features()) or ARCHITECTURES["portable"]
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if name in ("host", "generic", "riscv64"):
        return _named_cpu(name, name if name == "riscv64" else host_machine())
    known = [*ARCHITECTURES, "host", "riscv64"]
    for machine in MACHINES:
        known += known_cpus(machine)
        if name in known:
            return _named_cpu(name, machine)
    nearest = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(name[:60], known, 1))
    raise KVPassError(
        f"--arch must be one of {', '.join(ARCHITECTURES)}, or a CPU that IREE knows, "
        f"such as znver4, neoverse-v2 or riscv64, not {name!r:.60}{nearest}"
    )
