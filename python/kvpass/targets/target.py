"""What differs from one kind of device to another. Code outside `targets` has only this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kvpass.artifact.manifest import TargetDescription
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.iree_flags import IreeFlag
from kvpass.targets.kernels.abi import DOTS, Dot

if TYPE_CHECKING:  # choosing a target must not import the compiler
    from iree.compiler import ir

    from kvpass.artifact.manifest import Interface
    from kvpass.targets.kernels.dispatch import Entry


class Target(ABC):
    name: str  # as --target has it
    arch: str
    user_flags: tuple[IreeFlag, ...]  # --iree-flag

    step_function: ClassVar[str]  # the entry point whose commands are replayed
    divides_keys: ClassVar[bool]  # a short call's attention shares out each token's keys
    counts_workers: ClassVar[bool]  # a kernel's workgroups depend on the device's workers
    reads_bf12: ClassVar[bool]  # the kernels take bf16 weights in 12 bits
    widens_weights: ClassVar[bool]  # generated code may be given 16-bit weights
    reads_slabs: ClassVar[bool] = False  # the kernels take 16-bit weights as the tensor cores' fragments

    @property
    @abstractmethod
    def description(self) -> TargetDescription:
        """What the runtime and the flag files need to know."""

    @property
    @abstractmethod
    def hal_device(self) -> str: ...

    @property
    @abstractmethod
    def flags(self) -> list[str]:
        """For `iree-compile`."""

    @abstractmethod
    def with_flags(self, flags: tuple[IreeFlag, ...]) -> Target:
        """With the user's own flags, which may change what a host needs."""

    @property
    @abstractmethod
    def kernels_name(self) -> str:
        """For the log."""

    @property
    def kernel_object(self) -> Path | None:
        """What is linked into the module."""
        return None

    @property
    def fastest_arithmetic(self) -> Arithmetic:
        """The export's probe decides how much of it a model gets."""
        return Arithmetic()

    def dot_for(self, dtype: str, codes: str) -> Dot:
        """How inputs of that type meet a quantised weight."""
        return DOTS[dtype]

    def staged_bytes(self, constants: Mapping[str, float]) -> int:
        """For each token, if a kernel of its own prepares that projection's input; else 0."""
        return 0

    @abstractmethod
    def uses_kernels(self, no_kernels: bool) -> bool: ...

    @abstractmethod
    def define_kernels(self, module: ir.Operation, name: str, entries: Sequence[Entry]) -> None: ...

    @abstractmethod
    def check_generated_code(self, module: ir.Operation) -> None:
        """Refuses ops that no kernel took, if IREE's code for them would be wrong."""

    @abstractmethod
    def decoder_calls(self, module: ir.Operation, interface: Interface, values: dict[str, Any]) -> str:
        """The text of the entry points that run the decoder."""

    def stream_passes(self) -> list[Any]:
        """What it needs done to a decoder in IREE's `stream` IR, besides what every target does."""
        return []

    def hal_passes(self, devices: int) -> list[Any]:
        """Likewise in the `hal` IR."""
        return []
