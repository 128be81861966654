"""Specialises the package's PTX, by filling in the placeholders that lib/cuda/parameters.cuh describes."""

import re
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from kvpass.targets.cuda.launch import Constants, Launch

# The kernels need nothing newer, and a driver refuses a version beyond its own. This one is CUDA 12.0's.
_HEADER = """.version 8.0
.target sm_80
.address_size 64

.extern .shared .align 16 .b8 shared_memory[];
"""


def ptx_file() -> Path | None:
    """None where the package was built without it."""
    found = files("kvpass").joinpath("targets", "cuda", "objects", "kernels.ptx")
    return Path(str(found)) if found.is_file() else None


@cache
def _bodies() -> dict[str, str]:
    path = ptx_file()
    assert path is not None
    text = re.sub(r"(?m)^\s*//.*\n|^\n", "", path.read_text(encoding="ascii"))
    return dict(re.findall(r"(?ms)^\.visible \.entry (\w+)\(\)\n(.*?^}\n)", text))


def _with_constants(body: str, constants: Constants) -> str:
    """Also turns divisions by powers of two into shifts, which the driver's compiler leaves to NVRTC."""
    powers_of_two: dict[str, int] = {}
    writes = Counter(re.findall(r"\s(%r\d+),", re.sub(r",.*", ",", body)))  # a loop may reuse a register

    def filled(placeholder: re.Match[str]) -> str:
        kind, register, key = placeholder.groups()
        if kind == "f32":
            return f"mov.f32 {register}, 0f{struct.pack('>f', constants[key]).hex()};"
        if (value := int(constants[key])).bit_count() == 1 and writes[register] == 1:
            powers_of_two[register] = value
        return f"mov.b32 {register}, {value};"

    def as_shift(division: re.Match[str]) -> str:
        name, operands, divisor = division.groups()
        if (value := powers_of_two.get(divisor)) is None:
            return division[0]
        return (
            f"shr.u32 {operands}, {value.bit_length() - 1};"
            if name == "div"
            else f"and.b32 {operands}, {value - 1};"
        )

    body = re.sub(r"mov\.(\w+) (%\w+), <(\w+)>;", filled, body)
    return re.sub(r"(div|rem)\.u32\s+(%\w+, %\w+), (%\w+);", as_shift, body)


def _entry(name: str, launch: Launch, buffers: Sequence[str]) -> str:
    def null_if_absent(load: re.Match[str]) -> str:
        return load[0] if load[2] in buffers else f"mov.u64 {load[1]}, 0;"

    body = _bodies()[launch.function]
    present = {f"has_{each}": each in buffers for each in re.findall(r"<has_(\w+)>", body)}
    body = _with_constants(body, {**present, **launch.constants, "warps": launch.warps})
    body = re.sub(r"ld\.param\.u64 (%\w+), \[param_(\w+)\];", null_if_absent, body)
    parameters = ", ".join([*(f".param .u64 param_{each}" for each in buffers), ".param .u32 param_tokens"])
    return f".visible .entry {name}({parameters})\n.maxntid {launch.threads}, 1, 1\n{body}"


def module_text(launches: Mapping[str, Launch], buffers: Sequence[str]) -> str:
    """A function of each name. It takes the buffers' addresses, and then the count of tokens."""
    return "\n".join([_HEADER, *(_entry(name, launch, buffers) for name, launch in launches.items())])
