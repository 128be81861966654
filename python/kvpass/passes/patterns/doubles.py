"""What a model computes for its tokens in f64 is computed in f32. Expressions of weights alone keep f64.

IREE narrows f64 too, but would then misread a parameter that is stored so.
"""

from dataclasses import replace

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import block_of, literal, name_of, ops_in, terminator
from kvpass.ir.tensors import DTYPE_CODES, carries_tokens, is_tensor, type_of

_DTYPE_OPERANDS = {
    **dict.fromkeys(("to.dtype", "to.dtype_layout", "_to_copy", "arange"), 1),
    **dict.fromkeys(("to.device", "softmax.int", "cumsum"), 2),
    **dict.fromkeys(("sum.dim_IntList", "mean.dim"), 3),
}


def _is_double(value: ir.Value) -> bool:
    return is_tensor(value) and type_of(value).dtype == "f64"


def narrow_doubles(function: ir.Operation) -> None:
    if any(map(_is_double, [*block_of(function).arguments, *terminator(function).operands])):
        return  # its caller wants f64
    for op in ops_in(function):
        if not any(map(carries_tokens, op.results)):
            continue
        for position, operand in enumerate(op.operands):
            if _is_double(operand) and not carries_tokens(operand):
                op.operands[position] = Builder(op).convert(operand, "f32")
        for result in filter(_is_double, op.results):
            result.set_type(replace(type_of(result), dtype="f32").as_torch())
            at = _DTYPE_OPERANDS.get(name_of(op).removeprefix("aten."))
            if at is not None and literal(op.operands[at]) == DTYPE_CODES["f64"]:
                op.operands[at] = Builder(op).value(DTYPE_CODES["f32"])
