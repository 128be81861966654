"""Gives each call of a CUDA kernel an executable, with a function for each range of token counts.

IREE chooses among those as it records a command, and as it compiles where the count is fixed.
"""

from collections.abc import Sequence

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import nested_ops
from kvpass.ir.symbols import append_symbols, render
from kvpass.targets.cuda import attention, linear
from kvpass.targets.cuda.launch import Launches
from kvpass.targets.cuda.ptx import module_text
from kvpass.targets.kernels.dispatch import Entry


def launches_of(entry: Entry) -> Launches:
    """Empty for what is left to the portable kernels."""
    constants = entry.constants
    match entry.kernel:
        case "pack_inputs":
            return [(None, linear.Projection(constants).pack_inputs())]
        case "linear" | "expert_linear" if linear.takes_weights(constants):
            return linear.Projection(constants).launches()
        case "embedding":
            return linear.embedding(constants)
        case "write_cache" if attention.takes_cache(constants):
            return [(None, attention.write_cache(constants))]
        case "attend" if attention.takes_cache(constants):
            return attention.Attention(constants).launches(entry.bindings["partials"].size)
    return []


def _define(module: ir.Operation, entry: Entry, launches: Launches) -> str:
    """Returns the function that dispatches refer to. The others are its fallbacks."""
    names = [f"{entry.name}_by_{launch.function}_{number}" for number, (_, launch) in enumerate(launches)]
    text = module_text(
        {name: launch for name, (_, launch) in zip(names, launches, strict=True)}, list(entry.bindings)
    )
    exports = [
        {
            "name": name,
            "launch": launch,
            "grid": {axis: extent.as_affine() for axis, extent in zip("xyz", launch.grid, strict=True)},
            "most_tokens": most,
            "fallback": fallback,
        }
        for name, fallback, (most, launch) in zip(names, [*names[1:], None], launches, strict=True)
    ]
    bindings = ["#buffer"] * len(entry.bindings)
    values = {"entry": entry, "bindings": bindings, "exports": exports, "ptx": ir.StringAttr.get(text)}
    append_symbols(module, render(__package__, "kernel.mlir.j2", **values))
    return names[0]


def _redirect(dispatch: ir.Operation, executable: str, function: str) -> None:
    """Also casts the token count to i32, which IREE does only for executables that it compiles."""
    at = sum(list(dispatch.attributes["operandSegmentSizes"])[:2]) - 1
    narrow = Builder(dispatch).create("arith.index_castui", [ir.Type.parse("i32")], [dispatch.operands[at]])
    dispatch.operands[at] = narrow.result
    dispatch.attributes["entry_points"] = ir.ArrayAttr.get([ir.SymbolRefAttr.get([executable, function])])


def link_kernels(module: ir.Operation, name: str, entries: Sequence[Entry]) -> list[Entry]:
    """Takes the calls that it can from the executable `name`, and gives the other entries."""
    functions = {each.name: _define(module, each, found) for each in entries if (found := launches_of(each))}
    for dispatch in nested_ops(module, "flow.dispatch"):
        executable, entry = ir.SymbolRefAttr(dispatch.attributes["entry_points"][0]).value
        if executable == name and entry in functions:
            _redirect(dispatch, entry, functions[entry])
    return [each for each in entries if each.name not in functions]
