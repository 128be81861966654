"""`--iree-flag`: a user's own flags for `iree-compile`."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kvpass.errors import KVPassError
from kvpass.targets.iree_tool import reason_of, run_on_empty_module

# The flags that kvpass must decide, each with its reason.
_RESERVED = {
    r"o|h|help.*|version|compile-(to|from|mode)|output-format|emit-mlir-bytecode|split-input-file"
    r"|iree-(input-type|execution-model|vm-bytecode-module-output-format|llvmcpu-list-targets)": (
        "kvpass runs the compiler several times, and needs a module from the last run; "
        "--compile-to gives IR for stock iree-compile"
    ),
    r"iree-hal-(target-device|target-backends|local-target-device-backends)|iree-llvmcpu-target-triple": (
        "--target, --arch and --devices choose that"
    ),
    r"iree-scheduling-optimize-bindings|iree-input-(demote-(f32|i64)|promote)-.*": (
        "the kernels and the runtime depend on how buffers are typed and bound"
    ),
}
_WRITES = (
    r".*-(to|file|output-path|crash-reproducer|tree-dir|source-listing)"
    r"|iree-parameter-(export|splat)|iree-opt-(export|splat)-parameters"
)
_READS = (
    r".*-(spec-path|search-path|filename|file-name|library|bc-dir)|iree-hal-substitute-.*"
    r"|iree-(link-bitcode|load-plugin|parameter-import)"
)
_KEYED = r"iree-hal-substitute-executable-[a-z]+|iree-(link-bitcode|load-plugin)|.*parameter.*"  # KEY=PATH
# These take text, which names no file and no program.
_HARMLESS_TEXT = r"iree-(llvmcpu|cuda|rocm|vulkan)-(target(-cpu|-abi)?(-features)?|enable-(llvm-)?ukernels)"


@dataclass(frozen=True)
class IreeFlag:
    text: str  # as it was given

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?s)--?[A-Za-z][\w.-]*(=.*)?", self.text):
            raise KVPassError(
                f"--iree-flag takes one flag, as --iree-flag=--NAME=VALUE, not {self.text!r:.80}"
            )

    @property
    def name(self) -> str:
        return self.text.partition("=")[0].lstrip("-")

    @property
    def value(self) -> str:
        return self.text.partition("=")[2]

    @property
    def _path(self) -> str:
        """The end of its value, if that is a path."""
        if self.value == "-" or not re.fullmatch(f"{_WRITES}|{_READS}", self.name):
            return ""
        return self.value.split("=", 1)[-1] if re.fullmatch(_KEYED, self.name) else self.value

    @property
    def written(self) -> Path | None:
        return Path(self._path).expanduser() if self._path and re.fullmatch(_WRITES, self.name) else None

    def _with_path(self, path: object) -> str:
        return f"{self.text.removesuffix(self._path)}{path}" if self._path else self.text

    @property
    def argument(self) -> str:
        """The compiler runs in a folder of its own, and a path means what it does where the user is."""
        return self._with_path(Path(self._path).expanduser().absolute())

    @property
    def recorded(self) -> str:
        """With no folder of this machine."""
        return self._with_path(Path(self._path).name)

    @property
    def digest(self) -> str:
        """Of the files that it has the compiler read, such as a tuning spec."""
        if not self._path or self.written:
            return ""
        path, total = Path(self._path).expanduser(), hashlib.sha256()
        path = path if path.exists() else path.with_name(path.name.partition("@")[0] or "@")  # FILE@ENTRY
        try:
            for each in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
                total.update(repr((each.name, each.read_bytes())).encode())
        except OSError as error:
            raise KVPassError(f"cannot read {path}, which --{self.name} names: {error.strerror}") from error
        return total.hexdigest()


def check_flags(flags: Sequence[IreeFlag]) -> None:
    """Takes a moment, where the export would fail only at its end."""
    for flag in flags:
        for names, reason in _RESERVED.items():
            if re.fullmatch(names, flag.name):
                raise KVPassError(f"--iree-flag cannot set {flag.text.partition('=')[0]}: {reason}")
    arguments = [each.recorded if each.written else each.argument for each in flags]
    if (done := run_on_empty_module(["--compile-to=input", *arguments])).returncode:
        raise KVPassError(f"iree-compile refuses an --iree-flag: {reason_of(done.stderr, done.returncode)}")


@cache
def _plain_flags() -> frozenset[str]:
    """IREE's switches, numbers and choices, as its help lists them."""
    listed = re.findall(
        r"(?m)^ +--(iree-[\w.-]+)(?:\[?=<([^>]*)>)?", run_on_empty_module(["--help-hidden"]).stdout
    )
    plain = (
        "",
        "int",
        "uint",
        "long",
        "ulong",
        "number",
        "value",
        "optimization level",
        "power of two byte size",
    )
    return frozenset(name for name, kind in listed if kind in plain)


def is_harmless(flag: IreeFlag) -> bool:
    """Whether a manifest may ask for it: it can name no file to read or write, and no program or plugin."""
    is_known = re.fullmatch(_HARMLESS_TEXT, flag.name) or flag.name in _plain_flags()
    return bool(is_known and re.fullmatch(r"[\w+,.:-]*", flag.value))
