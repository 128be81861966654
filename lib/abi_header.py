"""Writes the C declarations of the kernels' ABI. Usage: abi_header.py ABI.PY OUTPUT"""

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Each enum's name in C, and its members' prefix.
_ENUMS = {
    "Element": ("element", ""),
    "Dot": ("dot_kind", "DOT_"),
    "NormKind": ("norm", "NORM_"),
    "Activation": ("activation", ""),
}


def _structs(struct: Any) -> Iterator[str]:
    """Those that it contains come first."""
    members = []
    for name, kind in struct.members.items():
        if not isinstance(kind, str):
            yield from _structs(kind)
        members.append(f"  _Alignas(8) {kind if isinstance(kind, str) else 'struct ' + kind.name} {name};")
    yield "\n".join([f"struct {struct.name} {{", *members, "};"])


def _declarations(abi: dict[str, Any]) -> Iterator[str]:
    yield "// Generated from abi.py.\n#pragma once\n#include <stdint.h>"
    yield from (f"#define {name} {value}" for name, value in abi.items() if type(value) is int)
    for name, (tag, prefix) in _ENUMS.items():
        yield f"enum {tag} {{ {', '.join(f'{prefix}{each.name} = {each.value}' for each in abi[name])} }};"
    yield f"static const int RECORD_BYTES[] = {{{', '.join(map(str, abi['RECORD_BYTES'].values()))}}};"
    for kernel in abi["KERNELS"].values():
        yield from _structs(kernel.parameters)
        yield f"void {kernel.function}(const struct {kernel.parameters.name} *);"


if __name__ == "__main__":
    Path(sys.argv[2]).write_text("\n".join(dict.fromkeys(_declarations(runpy.run_path(sys.argv[1])))) + "\n")
