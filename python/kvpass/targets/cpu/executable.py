"""Links the C kernels that a module calls into one executable."""

from collections.abc import Sequence

from iree.compiler import ir

from kvpass.ir.symbols import append_symbols, render
from kvpass.targets.kernels.abi import FEW_TOKENS, KERNELS, ROUNDS, ROUNDS_FOR_FEW_TOKENS, WORK
from kvpass.targets.kernels.dispatch import Entry


def define_kernels(
    module: ir.Operation, name: str, entries: Sequence[Entry], executable_format: str, object_name: str
) -> None:
    used = [KERNELS[entry.kernel] for entry in entries]
    values = {
        "name": name,
        "entries": entries,
        "kernels": KERNELS,
        "functions": {each.function: len(list(each.parameters.words())) for each in used},
        "work": WORK.members,
        "executable_format": executable_format,
        "rounds": ROUNDS,
        "rounds_for_few_tokens": ROUNDS_FOR_FEW_TOKENS,
        "few_tokens": FEW_TOKENS,
        "object": object_name,
    }
    append_symbols(module, render(__package__, "kernels.mlir.j2", **values))
