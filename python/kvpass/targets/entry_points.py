"""Wraps the lowered functions in the module's public entry points."""

from iree.compiler import ir, passmanager

from kvpass.artifact.manifest import Interface
from kvpass.errors import KVPassError
from kvpass.ir.builder import to_attribute
from kvpass.ir.diagnostics import describe
from kvpass.ir.graph import functions, ops_in
from kvpass.ir.signature import DECODER, EMBEDDER, roles
from kvpass.ir.symbols import CACHE_DEVICE, append_symbols, render, symbol_name
from kvpass.targets.choice import Hardware
from kvpass.targets.gpu.architectures import Gpu
from kvpass.targets.gpu.entry_points import define_step_kernels


def _lower_torch(module: ir.Operation) -> None:
    """Done here and not in `iree-compile`, so that the entry points can call plain tensor functions."""
    try:
        passmanager.PassManager.parse("builtin.module(torch-to-iree{emit-async-entry-points=false})").run(
            module
        )
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        reason = first.message.splitlines()[0]
        raise KVPassError(
            f"IREE cannot compile this model: {reason} (at {describe(first.location)})"
        ) from error


def add_entry_points(module: ir.Operation, interface: Interface, hardware: Hardware) -> None:
    decoder = next(function for function in functions(module) if symbol_name(function) == DECODER)
    assert roles(decoder) == ["embeddings", "positions", "indices", "rows", "slots"]
    _lower_torch(module)
    caches = []
    for op in ops_in(module):
        if symbol_name(op) in (DECODER, EMBEDDER):
            op.attributes["sym_visibility"] = to_attribute("private")
        if CACHE_DEVICE in op.attributes:
            device, tensor = op.attributes[CACHE_DEVICE].value, op.attributes["type"].value
            caches.append({"symbol": symbol_name(op), "type": tensor, "device": device})
    values = {
        "width": interface.embedding_width,
        "vocabulary": interface.logit_count,
        "token_limit": interface.vocab_size,
        "context": interface.context,
        "position_limit": interface.context + interface.largest_shift,
        "slots": interface.max_sequences,
        "devices": interface.devices,
        "shared": "attributes {iree.abi.stub, inlining_policy = #util.inline.never}",
        "longest_call": interface.ring_slack + 1 if interface.ring else None,
    }
    package = "gpu" if isinstance(hardware, Gpu) else "cpu"
    calls = render(f"{__package__}.{package}", "forward.mlir.j2", **values)
    if isinstance(hardware, Gpu):
        calls += define_step_kernels(module, interface, hardware)
    append_symbols(module, render(__package__, "entry_points.mlir.j2", caches=caches, calls=calls, **values))
