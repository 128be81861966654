"""Runs `torch.export`, and leaves a program that torch-mlir can import."""

import io
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import PurePath
from typing import Any

import torch
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from kvpass.errors import KVPassError
from kvpass.frontend.hf_model import refusing
from kvpass.ir.diagnostics import WAY_OUT

KEY_PREFIX = "model."  # what is traced holds the model as its attribute `model`

_IMPORTABLE = {torch.sym_max: torch.ops.prim.max.int, torch.sym_min: torch.ops.prim.min.int}


def _needs_functionalising(program: Any) -> bool:
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    mutating = [
        each for each in targets if isinstance(each, torch._ops.OpOverload) and each._schema.is_mutable
    ]
    return bool(mutating) or any(isinstance(each, torch._ops.HigherOrderOperator) for each in targets)


def _name_of(target: Any) -> str:
    return str(target).removesuffix(".default")


def _decompositions(program: Any, understood: Container[str]) -> dict[Any, Any]:
    """Empty unless an unknown op takes an activation, as decomposing costs a second trace."""
    activations = {
        node for node in program.graph.nodes if node.name == program.graph_signature.user_inputs[0]
    }
    others = set()
    for node in program.graph.nodes:
        if isinstance(node.meta.get("val"), torch.SymInt) or activations.isdisjoint(node.all_input_nodes):
            continue
        activations.add(node)
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.returns:
            others |= set() if _name_of(node.target) in understood else {node.target}
    if not others:
        return {}
    table = torch.export.default_decompositions().materialize()
    if others.isdisjoint(table):
        return {}
    return {op: each for op, each in table.items() if _name_of(op) not in understood}


def _failure(error: Exception) -> KVPassError:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if {"transformers", "transformers_modules"} & set(PurePath(frame.filename).parts)
    ]
    where = f" (at {PurePath(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    reason = re.split(r"\n|\. ", str(error).strip())[0][:200]
    if "data-dependent" in reason:
        reason = "kvpass has no support for a branch or a size that depends on values"
    return KVPassError(f"cannot trace the model: {reason}{where}; {WAY_OUT}")


@contextmanager
def _without_torchs_reports() -> Iterator[None]:
    """When a trace fails, torch prints the graph so far, and logs its own stack."""
    loggers = [
        logging.getLogger(name) for name in logging.root.manager.loggerDict if name.startswith("torch.")
    ]
    enabled = [logger for logger in loggers if not logger.disabled]
    try:
        for logger in enabled:
            logger.disabled = True
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger in enabled:
            logger.disabled = False


def export_program(
    module: torch.nn.Module,
    example: tuple[Any, ...],
    dynamic_shapes: Any = None,
    check: Callable[[Any], None] = lambda program: None,
    understood: Container[str] | None = None,
) -> Any:
    """`check` sees the program while it has the guards of the model's own code.

    Ops that are not `understood` are decomposed into simpler ones, where torch knows how.
    """
    with refusing("cannot trace the model"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            # Lazy, or the graph's Python source is written six times.
            with _use_lazy_graph_module(True), _without_torchs_reports():
                program = torch.export.export(module, example, dynamic_shapes=dynamic_shapes)
        except Exception as error:
            raise _failure(error) from error
        check(program)
        table = {} if understood is None else _decompositions(program, understood)
        if table or _needs_functionalising(program):
            with _use_lazy_graph_module(True):
                program = program.run_decompositions(table)
    if changed := list(program.graph_signature.buffers_to_mutate.values()):
        raise KVPassError(
            f"cannot export a model that rewrites {changed[0].removeprefix(KEY_PREFIX)} as it runs"
        )
    for node in list(program.graph.nodes):
        # Checks on types and sizes have no users, and would keep their operands alive.
        if str(node.target).startswith(("aten._assert_", "aten.sym_constrain_")):
            program.graph.erase_node(node)
        elif node.target in _IMPORTABLE:
            node.target = _IMPORTABLE[node.target]
    return program
