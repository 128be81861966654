"""Builds the kernels that a module calls, for any of the GPU targets."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from iree.compiler import ir

from kvpass.cache_spec import ceil_div
from kvpass.errors import KVPassError
from kvpass.ir.attention import ATTENTION
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import functions, name_of, nested_ops, ops_in, terminator
from kvpass.ir.loops.recurrence import lanes_of
from kvpass.ir.symbols import append_symbols, render, symbol_name
from kvpass.ir.tensors import carries_tokens, type_of
from kvpass.targets.kernels.abi import MAX_HEAD_WIDTH
from kvpass.targets.kernels.dispatch import Entry
from kvpass.targets.portable_gpu import attention, linear, recurrence, steps
from kvpass.targets.portable_gpu.workgroup import THREADS, Workgroup

_Grid = tuple[int | str, ...]


def _panels(constants: Any) -> int:
    return linear.panels_of(constants["width"], constants["gated"])


def _across_lanes(constants: Any) -> _Grid:
    return ceil_div(lanes_of(constants), THREADS), "1"


# Each kernel's body, and its workgroups along each axis, where `n` is the number of tokens.
_KERNELS: dict[str, tuple[Callable[[Workgroup], None], Callable[[Any], _Grid]]] = {
    "linear": (linear.linear, lambda constants: (_panels(constants), f"n ceildiv {linear.TILE_TOKENS}")),
    "expert_linear": (
        linear.expert_linear,
        lambda constants: (_panels(constants), "n", constants["choices"]),
    ),
    "embedding": (linear.embedding, lambda constants: (1, "n")),
    "write_cache": (attention.write_cache, lambda constants: (constants["kv_heads"], "n")),
    "attend": (attention.attend, lambda constants: (constants["query_heads"], "n")),
    "convolve": (recurrence.convolve, _across_lanes),
    "scan": (recurrence.scan, _across_lanes),
    "validate_inputs": (steps.validate_inputs, lambda constants: (1, "1")),
    "greedy": (steps.greedy, lambda constants: (1, "n")),
}


def check_generated_code(module: ir.Operation) -> None:
    """Generated code for these would wait for the host, or be silently wrong on some Vulkan devices."""
    for op in (op for function in functions(module) for op in ops_in(function)):
        if name_of(op) == ATTENTION:
            raise RefusalError(
                op, f"on a GPU, attention needs a cache and heads of at most {MAX_HEAD_WIDTH} columns"
            )
        if any(carries_tokens(each) and type_of(each).dtype in ("f16", "bf16") for each in op.results):
            raise RefusalError(op, "the model computes in 16 bits, which only the CPU target does")


def check_weights(entries: Sequence[Entry], limit: int) -> None:
    largest = max(binding.size for entry in entries for binding in entry.bindings.values())
    if largest >= limit:
        raise KVPassError(
            f"a weight takes {largest / 2**30:.1f} GiB, but a GPU kernel reaches under {limit / 2**30:g}; "
            "use more --devices"
        )


def define_kernel(module: ir.Operation, entry: Entry, converts_f16: bool) -> ir.Operation:
    """In an executable of its own: IREE gives each entry of one the shared memory of them all."""
    build, grid = _KERNELS[entry.kernel]
    extents = dict(zip_longest("xyz", grid(entry.constants), fillvalue=1))
    values = {"entry": entry, "grid": extents, "sizes": range(entry.sizes), "threads": THREADS}
    append_symbols(module, render(__package__, "kernel.mlir.j2", **values))
    executable = ops_in(module)[-1]
    (function,) = functions(ops_in(executable, "builtin.module")[0])
    with ir.InsertionPoint(terminator(function)):
        build(Workgroup(function, entry.bindings, entry.constants, converts_f16))
    return executable


def define_kernels(module: ir.Operation, name: str, entries: Sequence[Entry], converts_f16: bool) -> None:
    """For the dispatches that name those entries of the executable `name`."""
    defined = {symbol_name(define_kernel(module, entry, converts_f16)) for entry in entries}
    for dispatch in nested_ops(module, "flow.dispatch"):
        executable, entry = ir.SymbolRefAttr(dispatch.attributes["entry_points"][0]).value
        if executable == name and entry in defined:
            dispatch.attributes["entry_points"] = ir.ArrayAttr.get([ir.SymbolRefAttr.get([entry, entry])])
