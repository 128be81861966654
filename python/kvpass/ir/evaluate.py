"""Runs pieces of torch IR in PyTorch, whose schemas the dialect's ops follow operand for operand."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from iree.compiler import ir

from kvpass.ir.bf12 import PACK_BF12, run_pack_bf12
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import LIST, UNKNOWN, ancestors, literal, name_of
from kvpass.ir.index_maps import dense_array
from kvpass.ir.lazy_torch import torch
from kvpass.ir.packing import PACK, run_pack
from kvpass.ir.parameters import COPYING_OPS, PARAMETER, key_of
from kvpass.ir.recurrent import CAUSAL_CONV, DELTA_RULE, SCANS
from kvpass.ir.recurrent_reference import convolve, scan
from kvpass.ir.tensors import is_tensor, type_of

_TORCH_NAMES = {
    "si8": "int8",
    "si32": "int32",
    "si64": "int64",
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "i1": "bool",
    "bf16": "bfloat16",
}


def torch_dtype(dtype: str) -> torch.dtype:
    return getattr(torch, _TORCH_NAMES[dtype])


def evaluate(
    value: ir.Value,
    known: Mapping[ir.Value, Any] | None = None,
    read_parameter: Callable[[str], torch.Tensor] | None = None,
) -> Any:
    """Computes a value from constants, parameters and the values that are `known`."""
    values = dict(known or {})
    for op in list(ancestors([value], stop=lambda op: op.results[0] in values)):
        if op.results[0] in values:
            continue
        if name_of(op) == PARAMETER and read_parameter is not None:
            values[op.result] = read_parameter(key_of(op))
            continue
        if name_of(op) == PARAMETER:
            raise RefusalError(op, f"it depends on the weight {key_of(op)}")
        if any(operand not in values for operand in op.operands):
            raise RefusalError(op, f"{name_of(op)} depends on the function's inputs")
        result = evaluate_op(op, [values[operand] for operand in op.operands])
        values.update(zip(op.results, result if len(op.results) > 1 else [result], strict=True))
    if value not in values:
        raise RefusalError(value.owner.owner.operation, "it is an input of the function")
    return values[value]


def evaluate_op(op: ir.Operation, arguments: list[Any]) -> Any:
    # 16-bit weights stay 16-bit while they are only copied.
    if name_of(op) not in COPYING_OPS and name_of(op) != "aten.to.dtype":
        arguments = [_as_typed(*pair) for pair in zip(op.operands, arguments, strict=True)]
    return _run(op, arguments)


def _as_typed(value: ir.Value, data: Any) -> Any:
    is_known = is_tensor(value) and type_of(value).dtype in _TORCH_NAMES
    return data.to(torch_dtype(type_of(value).dtype)) if is_known else data


def _run(op: ir.Operation, arguments: list[Any]) -> Any:
    name = name_of(op)
    if name == LIST:
        return arguments
    if name == "constant.device":
        return torch.device("cpu")
    if name.startswith("constant.") and literal(op.result) is not UNKNOWN:
        return literal(op.result)
    if name == "vtensor.literal" and (array := dense_array(op.result)) is not None:
        return torch.from_numpy(array)
    if name == PACK:
        return run_pack(op, *arguments)
    if name == PACK_BF12:
        return run_pack_bf12(op, *arguments)
    if name == CAUSAL_CONV:
        return convolve(*arguments)
    if name in SCANS:
        return scan(*arguments, is_delta=name == DELTA_RULE)
    if name == "aten.view":
        return arguments[0].reshape(arguments[1])  # the dialect's view does not care for strides
    namespace, _, rest = name.partition(".")
    base, _, overload = rest.partition(".")
    try:
        function = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
        schema = list(zip(function._schema.arguments, arguments, strict=True))
        keywords = {formal.name: actual for formal, actual in schema if formal.kwarg_only}
        return function(*(actual for formal, actual in schema if not formal.kwarg_only), **keywords)
    except (AttributeError, ValueError, RuntimeError, IndexError) as error:
        raise RefusalError(op, f"cannot evaluate {name}: {str(error).splitlines()[0]}") from error
