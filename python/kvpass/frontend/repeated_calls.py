"""Traces each distinct call of a torch function once, so that a model's later layers cost little.

All of the model's Python still runs, so no two layers are assumed to be alike. But where a line makes a call
that it has made before, on tensors of the same types and layouts, torch's shape inference is skipped, and the
earlier call's nodes are copied.
"""

import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, track_tensor
from torch.overrides import TorchFunctionMode

_PLAIN = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


class _UnknownArgumentError(Exception):
    """An argument that cannot be part of a cache key, so the call is traced as usual."""


def _describe(value: Any, tensors: list[FakeTensor]) -> Hashable:
    """A cache key for a call's argument. Appends its distinct tensors to `tensors`."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0
    if kind is torch.SymInt:
        return kind, value.node.expr
    if kind in (tuple, list, torch.Size):
        return kind, *(_describe(each, tensors) for each in value)
    if kind is slice:
        return kind, _describe((value.start, value.stop, value.step), tensors)
    if kind is not FakeTensor or value.constant is not None:
        raise _UnknownArgumentError
    if (number := _number_of(value, tensors)) is not None:
        return kind, number
    tensors.append(value)
    layout = (value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device)
    return kind, _describe(layout, tensors)


def _number_of(tensor: FakeTensor, among: list[FakeTensor]) -> int | None:
    return next((number for number, each in enumerate(among) if each is tensor), None)


def _call_context() -> Hashable:
    """What else shapes a call's nodes: torch's modes, and the source lines that a refusal would name."""
    found: list[Hashable] = [torch.is_grad_enabled(), torch.get_default_dtype()]
    found += torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "forward":
            found.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)


def _may_repeat(func: Callable[..., Any]) -> bool:
    """Only torch's pure functions: others may have state, and properties and in-place ops side effects."""
    module = getattr(func, "__module__", None) or "torch"  # the methods of tensors have none
    name = getattr(func, "__name__", "_")
    has_effects = name in ("__get__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    return module.partition(".")[0] == "torch" and not has_effects


def _node_of(tensor: FakeTensor, tracer: Any) -> fx.Node | None:
    """None for a tensor whose values torch knows, and may compute with."""
    slot = get_proxy_slot(tensor, tracer, None)
    return slot.proxy.node if slot and slot.constant is None and tensor.constant is None else None


def _is_about_sizes(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)


def _alias(tensor: FakeTensor) -> FakeTensor:
    """A new fake tensor with the same metadata, which later changes to the first do not affect."""
    with in_kernel_invocation_manager(tensor.fake_mode):
        return FakeTensor(tensor.fake_mode, tensor, tensor.fake_device)


@dataclass(frozen=True)
class _Call:
    inputs: list[fx.Node]
    nodes: list[fx.Node]  # without those about sizes, which the copies share
    output: fx.Node
    result: FakeTensor | int  # or the number of an input, as `contiguous` may return

    def repeat(self, tensors: list[FakeTensor], inputs: list[fx.Node], tracer: Any) -> FakeTensor:
        copies = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            copies[node] = tracer.graph.node_copy(node, lambda each: copies.get(each, each))
        result = tensors[self.result] if isinstance(self.result, int) else _alias(self.result)
        track_tensor(result, fx.Proxy(copies[self.output], tracer), constant=None, tracer=tracer)
        return result


def _record(
    tensors: list[FakeTensor], inputs: list[fx.Node], added: list[fx.Node], result: Any, tracer: Any
) -> _Call | None:
    """Only a call that gives one tensor, changes none, and has no size that depends on values."""
    nodes = [node for node in added if not _is_about_sizes(node)]
    own, output = {*inputs, *nodes}, _node_of(result, tracer) if type(result) is FakeTensor else None
    is_pure = all(
        isinstance(node.target, torch._ops.OpOverload)
        and not node.target._schema.is_mutable
        and all(each in own or _is_about_sizes(each) for each in node.all_input_nodes)
        for node in nodes
    )
    depends_on_values = any(node.meta.get("unbacked_bindings") for node in added)
    if output not in own or not is_pure or depends_on_values or len(set(inputs)) < len(inputs):
        return None
    number = _number_of(result, tensors)
    return _Call(inputs, nodes, output, _alias(result) if number is None else number)


class RepeatedCalls(TorchFunctionMode):
    """Enter it inside what `torch.export` traces, where it comes before that function's own modes."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[Hashable, _Call | None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not _may_repeat(func) or not (mode := get_proxy_mode()):
            return func(*args, **kwargs)
        tensors: list[FakeTensor] = []
        tracer, key = mode.tracer, None
        with torch._C.DisableTorchFunction(), suppress(_UnknownArgumentError):
            arguments = _describe((args, list(kwargs.items())), tensors)
            inputs = [_node_of(each, tracer) for each in tensors]
            key = (func, arguments, tracer, _call_context()) if all(inputs) else None
            if call := self._calls.get(key):
                return call.repeat(tensors, inputs, tracer)
        last = next(reversed(tracer.graph.nodes))
        result = func(*args, **kwargs)
        if key is not None and key not in self._calls:
            added = list(takewhile(lambda node: node is not last, reversed(tracer.graph.nodes)))
            with torch._C.DisableTorchFunction():
                self._calls[key] = _record(tensors, inputs, added[::-1], result, tracer)
        return result
