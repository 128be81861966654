"""Everything that an export can be asked for, and the hash that tells one export from another."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import kvpass
from kvpass.errors import KVPassError
from kvpass.exporter.added_passes import AddedPasses
from kvpass.installation import version_of
from kvpass.planning.placement import Placement, check_choice
from kvpass.quantisation.config import WEIGHT_TYPES
from kvpass.targets.choice import DISTRIBUTED_TARGETS
from kvpass.targets.target import Target

ACTIVATION_TYPES = ("auto", "int8", "int16", "f32")
COMPILE_TO_CHOICES = ("torch", "passes", "vmfb")

_TOOLS = ("kvpass", "torch", "torch-mlir", "transformers", "iree-base-compiler", "iree-base-runtime")


@dataclass(frozen=True)
class ExportOptions:
    placement: Placement
    target: Target
    weights: str
    kernels: bool
    trust_remote_code: bool = False  # and the model has some
    activations: str = "auto"  # the narrowest that a kernel may round its inputs to
    adapter: str | None = None  # as --adapter finds it again
    distributed: bool = False
    added_passes: AddedPasses = AddedPasses()  # noqa: RUF009

    def __post_init__(self) -> None:
        check_choice("--weights", self.weights, WEIGHT_TYPES)
        check_choice("--activations", self.activations, ACTIVATION_TYPES)
        if self.distributed and not self.target.has_collectives:
            raise KVPassError(
                f"--distributed is for {', '.join(DISTRIBUTED_TARGETS)}, not --target {self.target.name}; "
                "without it, --devices spreads the model over the GPUs of one host"
            )
        if self.distributed and self.placement.devices < 2:
            raise KVPassError("--distributed needs several ranks; give --devices or --shares")

    def as_dict(self) -> dict[str, Any]:
        chosen = {"target": self.target.name, "arch": self.target.arch, "weights": self.weights}
        return {
            **asdict(self.placement),
            "shares": self.placement.shares_flag,
            **chosen,
            "activations": self.activations,
            "no_kernels": not self.kernels,
            "trust_remote_code": self.trust_remote_code,
            "adapter": self.adapter,
            **({"distributed": True} if self.distributed else {}),
            **({"iree_flag": flags} if (flags := [each.text for each in self.target.user_flags]) else {}),
            **self.added_passes.as_dict(),
        }


def tool_versions() -> dict[str, str]:
    return {tool: version_of(tool) or "" for tool in _TOOLS}


@cache
def _own_code(kernel_object: Path | None) -> str:
    """A checkout's version number does not change with its code."""
    package = Path(kvpass.__file__).parent
    paths = [*sorted(package.rglob("*.py")), *sorted(package.rglob("*.j2")), *filter(None, [kernel_object])]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def export_hash(checkpoint_identity: str, options: ExportOptions, compile_to: str = "vmfb") -> str:
    covered = [
        checkpoint_identity,
        compile_to == "vmfb",  # in the cache, IR has a folder of its own
        options.as_dict()
        | {"adapter": None, "load_pass_plugin": None},  # their files count, wherever they are
        options.added_passes.identity,
        [each.digest for each in options.target.user_flags],
        options.target.description.cpu_features,  # --arch host has other ones on another host
        tool_versions(),
        _own_code(options.target.kernel_object),
    ]
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()
