"""Links the C kernels that a module calls into one executable."""

from collections.abc import Sequence
from typing import NamedTuple

from iree.compiler import ir

from kvpass.ir.symbols import append_symbols, render
from kvpass.targets.kernels.abi import FEW_TOKENS, KERNELS, ROUNDS, ROUNDS_FOR_FEW_TOKENS, WORK
from kvpass.targets.kernels.dispatch import Entry


class _Call(NamedTuple):
    entry: Entry
    function: str
    struct: str  # the type of its parameters
    fields: list[tuple[str, int, bool]]  # each one's name, its value, and whether that is known now


def _call_of(entry: Entry) -> _Call:
    kernel = KERNELS[entry.kernel]
    fields = [
        (name, word, name not in entry.bindings and name not in WORK.members)
        for name, word in kernel.constant_words(entry.constants).items()
    ]
    return _Call(entry, kernel.function, f"memref<{len(fields)}xi64>", fields)


def define_kernels(
    module: ir.Operation, name: str, entries: Sequence[Entry], executable_format: str, object_name: str
) -> None:
    calls = list(map(_call_of, entries))
    values = {
        "name": name,
        "entries": entries,
        "calls": calls,
        "functions": {each.function: each.struct for each in calls},
        "executable_format": executable_format,
        "rounds": ROUNDS,
        "rounds_for_few_tokens": ROUNDS_FOR_FEW_TOKENS,
        "few_tokens": FEW_TOKENS,
        "object": object_name,
    }
    append_symbols(module, render(__package__, "kernels.mlir.j2", **values))
