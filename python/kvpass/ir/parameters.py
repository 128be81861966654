"""`kvpass.parameter`: a weight that stays outside the IR, and the expressions made of weights alone."""

from collections.abc import Iterable

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import LIST, ancestors, name_of, producer
from kvpass.ir.index_maps import MOVES
from kvpass.ir.tensors import TensorType, carries_tokens, is_tensor, type_of

PARAMETER = "kvpass.parameter"

# Ops whose results are copies of their operands' elements, or zeros.
COPYING_OPS = frozenset({*MOVES, LIST, "aten.cat", "aten.constant_pad_nd"})


def build_parameter(builder: Builder, key: str, result: TensorType) -> ir.Value:
    return builder.custom(PARAMETER, [result], [], key=key).result


def key_of(parameter: ir.Operation) -> str:
    return str(parameter.attributes["key"].value)


def parameter_keys(values: Iterable[ir.Value]) -> frozenset[str]:
    return frozenset(key_of(op) for op in ancestors(values) if name_of(op) == PARAMETER)


def is_constant(value: ir.Value) -> bool:
    """Whether a value is the same in every call."""
    if carries_tokens(value) or producer(value) is None:
        return False

    def varies(op: ir.Operation) -> bool:
        inputs_vary = any(carries_tokens(each) or producer(each) is None for each in op.operands)
        return inputs_vary or not op.name.startswith("torch.")

    return not any(varies(op) for op in ancestors([value], stop=varies))


def are_quantised_alike(weights: Iterable[ir.Value]) -> bool:
    """Whether one matrix can hold their rows, and be no larger than they are. It can if none is quantised."""
    kinds = {
        (str(op.attributes["stored"]), str(op.attributes["grouping"]))
        if "grouping" in op.attributes
        else None
        for op in ancestors(weights)
        if name_of(op) == PARAMETER
    }
    return len(kinds) <= 1


def stored_dtype(value: ir.Value) -> str:
    """The narrowest type that is known to hold a constant without loss.

    The graph computes in f32; a parameter's `stored` attribute says what its values came from: a
    float type, or the codes of a quantised weight.
    """
    dtypes = set()
    for op in ancestors([value], stop=lambda op: name_of(op) not in COPYING_OPS):
        if name_of(op) in COPYING_OPS or not is_tensor(op.results[0]):
            continue
        dtypes.add(
            op.attributes["stored"].value if "stored" in op.attributes else type_of(op.results[0]).dtype
        )
    dtypes.discard("si64")  # the indices of a selection
    return dtypes.pop() if len(dtypes) == 1 else type_of(value).dtype
