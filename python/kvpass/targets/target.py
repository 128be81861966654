"""What differs from one kind of device to another. Code outside `targets` has only this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kvpass.artifact.manifest_parts import TargetDescription
from kvpass.targets.arithmetic import Arithmetic
from kvpass.targets.iree_flags import IreeFlag
from kvpass.targets.kernels.abi import DOTS, Dot

if TYPE_CHECKING:  # choosing a target must not import the compiler
    from iree.compiler import ir

    from kvpass.artifact.manifest_parts import Interface
    from kvpass.ir.pass_manager import Pass
    from kvpass.targets.kernels.dispatch import Entry


class Target(ABC):
    name: str  # as --target has it
    arch: str
    user_flags: tuple[IreeFlag, ...]  # --iree-flag

    step_function: ClassVar[str]  # the entry point whose commands are replayed
    has_collectives: ClassVar[bool]  # ranks can exchange data, so that --distributed works
    splits_kv: ClassVar[bool]  # a short call's attention divides each token's keys among workgroups
    counts_workers: ClassVar[bool]  # a kernel's workgroups depend on the device's workers
    reads_bf12: ClassVar[bool]  # the kernels take bf16 weights in 12 bits
    widens_weights: ClassVar[bool]  # generated code may be given 16-bit weights
    reads_slabs: ClassVar[bool] = False  # the kernels take 16-bit weights as the tensor cores' fragments
    # If not empty, `iree-compile` loads neither these backends nor the input plugins that it does not need.
    unused_backends: ClassVar[tuple[str, ...]] = ()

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

    def features_needed_by(self, kernels: str) -> Sequence[str]:
        """The CPU features that a host needs for kernels of that instruction set."""
        return ()

    @property
    def fastest_arithmetic(self) -> Arithmetic:
        """The export's probe decides how much of it a model gets."""
        return Arithmetic()

    def dot_for(self, dtype: str, codes: str) -> Dot:
        """The dot product for inputs of that type and a quantised weight."""
        return DOTS[dtype]

    def packed_input_bytes(self, constants: Mapping[str, float]) -> int:
        """The bytes that the `pack_inputs` kernel writes for each token; 0 if this projection needs none."""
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

    @abstractmethod
    def exchange_lowering(self) -> Pass:
        """The pass that lowers a rank's exchanges, for `--distributed`."""

    @abstractmethod
    def passes_after(self, phase: str | None, devices: int) -> list[Pass]:
        """Its own passes on a decoder after `flow`, `stream` or `hal`; with None, before `iree-compile`."""

    def passes_after_preallocation(self) -> list[Pass]:
        """Its own passes on a decoder's `stream` IR, once a step's scratch buffers are globals."""
        return []

    def flags_until(self, phase: str | None) -> list[str]:
        """Further flags for the run of `iree-compile` that stops after that phase."""
        return []
