"""Wraps the lowered functions in the module's public entry points."""

from dataclasses import replace

from iree.compiler import ir, passmanager

from kvpass.artifact.manifest import PARAMETER_SCOPE, SIZES_PARAMETER
from kvpass.artifact.manifest_parts import Interface
from kvpass.errors import KVPassError
from kvpass.ir.builder import to_attribute
from kvpass.ir.cache import CacheSizes
from kvpass.ir.devices import PIPELINED, affinity
from kvpass.ir.diagnostics import describe
from kvpass.ir.graph import functions, ops_in, terminator
from kvpass.ir.pools import table_devices, table_name
from kvpass.ir.signature import DECODER, EMBEDDER, roles
from kvpass.ir.symbols import append_symbols, render, symbol_name
from kvpass.ir.tensors import shape_of
from kvpass.targets.cache_access import add_cache_access
from kvpass.targets.target import Target


def _lower_torch(module: ir.Operation) -> None:
    """Done here and not in `iree-compile`, so that the entry points can call plain tensor functions."""
    manager = passmanager.PassManager.parse("builtin.module(torch-to-iree{emit-async-entry-points=false})")
    try:
        manager.run(module)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        reason = first.message.splitlines()[0]
        raise KVPassError(
            f"IREE cannot compile this model: {reason} (at {describe(first.location)})"
        ) from error


def _take_sizes_from_loader(module: ir.Operation, pools: int, device: ir.Attribute | None) -> None:
    default = next(op for op in ops_in(module) if "kvpass.default_sizes" in op.attributes)
    names = ["slots", "context", *(f"count.{pool}" for pool in range(pools))]
    values = {
        "names": names,
        "count": len(names),
        "device": device,
        "scope": PARAMETER_SCOPE,
        "key": SIZES_PARAMETER,
    }
    count = len(ops_in(module))
    append_symbols(module, render(__package__, "loaded_sizes.mlir.j2", **values))
    for op in ops_in(module)[count:]:
        op.move_before(default)  # initializers run in order
    default.erase()


def add_entry_points(module: ir.Operation, interface: Interface, sizes: CacheSizes, target: Target) -> None:
    decoder = next(function for function in functions(module) if symbol_name(function) == DECODER)
    assert roles(decoder) == ["embeddings", "positions", "indices", "rows", "slots"]
    devices = table_devices(module)
    result_width = shape_of(terminator(decoder).operands[0])[-1]  # not every rank gives logits
    _lower_torch(module)
    _take_sizes_from_loader(module, len(sizes.pools), affinity(devices[0]))
    for op in ops_in(module):
        if symbol_name(op) in (DECODER, EMBEDDER):
            op.attributes["sym_visibility"] = to_attribute("private")
    values = {
        "width": interface.embedding_width,
        "vocabulary": result_width,
        "is_pipelined": PIPELINED in module.attributes,
        "token_limit": interface.vocab_size,
        "largest_shift": interface.largest_shift,
        "devices": interface.devices,
        "stub": "attributes {iree.abi.stub, inlining_policy = #util.inline.never}",
        "ring_chunk": interface.ring_slack + 1 if interface.ring else None,
        "table": table_name(devices[0]),
        "table_device": affinity(devices[0]),
    }
    values["check_rings"] = render(__package__, "check_rings.mlir.j2", **values)
    calls = target.decoder_calls(module, replace(interface, logit_count=result_width), values)
    append_symbols(module, render(__package__, "entry_points.mlir.j2", calls=calls, **values))
    add_cache_access(module, sizes, devices)
