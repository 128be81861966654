"""Runs passes written in Python under MLIR's PassManager, which verifies the IR after each."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, ClassVar, Protocol

from iree.compiler import ir, passmanager

from kvpass.ir.graph import erase_dead_ops, functions
from kvpass.ir.lazy_torch import import_seconds
from kvpass.ir.tensors import forget_types


class Pass(Protocol):
    """A frozen dataclass whose fields are its options."""

    name: ClassVar[str]

    def run(self, module: ir.Operation) -> None: ...


class Pipeline(Protocol):
    """Like a pass, but it stands for several."""

    name: ClassVar[str]

    def passes(self) -> Sequence["Pass | Pipeline"]: ...


def flattened(passes: Sequence[Pass | Pipeline]) -> list[Pass]:
    found: list[Any] = []
    for each in passes:
        found += flattened(each.passes()) if hasattr(each, "passes") else [each]
    return found


@contextmanager
def mlir_context() -> Iterator[None]:
    # The bindings look for a dialect's Python module at every op they wrap, until they find one.
    for dialect in ("torch", "torch_c"):
        sys.modules.setdefault(name := f"iree.compiler.dialects.{dialect}", ModuleType(name))
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        context.load_all_available_dialects()
        try:
            yield
        finally:
            forget_types()


def _clock() -> float:
    """Stands still while torch is imported, which is no cost of the pass that needs it first."""
    return time.perf_counter() - import_seconds()


def run_passes(
    module: ir.Operation,
    passes: Sequence[Pass | Pipeline],
    *,
    print_after_all: bool = False,
    timings: list[tuple[str, float]] | None = None,
) -> None:
    """Appends each pass's name and seconds to `timings`."""
    failures: list[BaseException] = []

    def adapt(each: Pass) -> Callable[[ir.Operation, Any], None]:
        def run(op: ir.Operation, state: Any) -> None:
            try:
                start = _clock()
                each.run(op.operation)
                for function in functions(op.operation):
                    erase_dead_ops(function)
                if timings is not None:
                    timings.append((each.name, _clock() - start))
            except BaseException as error:  # it cannot unwind through MLIR's C++ frames
                failures.append(error)
                state.signal_pass_failure()

        return run

    manager = passmanager.PassManager("builtin.module")
    if print_after_all:
        manager.enable_ir_printing()
    for each in flattened(passes):
        manager.add(adapt(each), name=type(each).__name__, argument=each.name)
    try:
        manager.run(module)
    except ir.MLIRError:
        if failures:
            raise failures[0] from None
        raise
