"""`!torch.vtensor` types, which the MLIR bindings know only as text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod

from iree.compiler import ir

DYNAMIC = -1

# torch's ScalarType, as the dialect's `dtype` operands number it.
DTYPE_CODES = {"si32": 3, "si64": 4, "f16": 5, "f32": 6, "f64": 7, "i1": 11, "bf16": 15}
DTYPE_BYTES = {"si8": 1, "si32": 4, "si64": 8, "f16": 2, "f32": 4, "f64": 8, "i1": 1, "bf16": 2}


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: str = "f32"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size == DYNAMIC]

    @property
    def byte_size(self) -> int:
        return prod(self.shape) * DTYPE_BYTES[self.dtype]

    def with_shape(self, shape: Sequence[int]) -> "TensorType":
        return replace(self, shape=tuple(shape))

    def with_size(self, axis: int, size: int) -> "TensorType":
        shape = list(self.shape)
        shape[axis] = size
        return self.with_shape(shape)

    def as_torch(self) -> ir.Type:
        return ir.Type.parse(f"!torch.vtensor<[{','.join(self._sizes())}],{self.dtype}>")

    def as_builtin(self) -> ir.Type:
        return ir.Type.parse(f"tensor<{'x'.join([*self._sizes(), self.dtype.replace('si', 'i')])}>")

    def _sizes(self) -> list[str]:
        return ["?" if size == DYNAMIC else str(size) for size in self.shape]


@cache
def _parse(type_: ir.Type) -> TensorType | None:
    match = re.fullmatch(r"!torch\.vtensor<\[([\d?,]*)\],(.+)>", str(type_))
    if match is None:
        return None
    sizes = match[1].split(",") if match[1] else []
    return TensorType(tuple(DYNAMIC if size == "?" else int(size) for size in sizes), match[2])


def forget_types() -> None:
    """Clears the cache of parsed types, which would keep their MLIR context alive."""
    _parse.cache_clear()


def is_tensor(value: ir.Value) -> bool:
    return _parse(value.type) is not None


def type_of(value: ir.Value) -> TensorType:
    parsed = _parse(value.type)
    assert parsed is not None, f"{value.type} is not a ranked torch tensor"
    return parsed


def shape_of(value: ir.Value) -> tuple[int, ...]:
    return type_of(value).shape


def carries_tokens(value: ir.Value) -> bool:
    """The token count is the only dynamic size in a decoder."""
    return is_tensor(value) and DYNAMIC in shape_of(value)
