"""Creates torch operations from Python values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from kvpass.ir.graph import literal, produced_by
from kvpass.ir.tensors import DTYPE_CODES, DYNAMIC, TensorType, shape_of, type_of

DEVICE = "kvpass.device"


def device_of(op: ir.Operation | None) -> int | None:
    """Where `shard` placed an operation."""
    return op.attributes[DEVICE].value if op is not None and DEVICE in op.attributes else None


def to_attribute(value: Any) -> ir.Attribute:
    match value:
        case ir.Attribute():
            return value
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get_f64(value)
        case str():
            return ir.StringAttr.get(value)
        case Mapping():
            return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items()})
    return ir.ArrayAttr.get([to_attribute(item) for item in value])


def from_attribute(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: from_attribute(entry.attr) for entry in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(from_attribute(item) for item in attribute)
    return attribute.value


class Builder:
    """Inserts ops before `before`. They take its location, and by default its device."""

    def __init__(self, before: ir.Operation, device: int | None = None) -> None:
        self.point = ir.InsertionPoint(before)
        self.location = before.location
        self.device = device_of(before) if device is None else device

    def create(
        self,
        name: str,
        types: Sequence[ir.Type],
        operands: Sequence[ir.Value] = (),
        attributes: Mapping[str, Any] | None = None,
        regions: int = 0,
    ) -> ir.Operation:
        converted = {key: to_attribute(item) for key, item in (attributes or {}).items() if item is not None}
        if self.device is not None and not name.startswith("torch.constant."):
            converted[DEVICE] = to_attribute(self.device)
        return ir.Operation.create(
            name, list(types), list(operands), converted, regions=regions, loc=self.location, ip=self.point
        ).operation

    def value(self, value: Any) -> ir.Value:
        """A Python scalar, None or list as a torch value."""
        if isinstance(value, ir.Value):
            return value
        if value is None:
            return self.create("torch.constant.none", [ir.Type.parse("!torch.none")]).result
        if isinstance(value, list | tuple):
            items = [self.value(item) for item in value]
            element = "vtensor" if items and "vtensor" in str(items[0].type) else "int"
            list_type = ir.Type.parse(f"!torch.list<{element}>")
            return self.create("torch.prim.ListConstruct", [list_type], items).result
        kind = type(value).__name__
        torch_type = ir.Type.parse(f"!torch.{kind}")
        return self.create(f"torch.constant.{kind}", [torch_type], attributes={"value": value}).result

    def aten(self, name: str, result: TensorType, *operands: Any) -> ir.Value:
        return self.create(f"torch.aten.{name}", [result.as_torch()], list(map(self.value, operands))).result

    def custom(
        self, name: str, results: Sequence[TensorType], operands: Sequence[ir.Value], /, **attributes: Any
    ) -> ir.Operation:
        """One of our own operations. `torch.operator` keeps the IR valid for tools that do not know it."""
        types = [result.as_torch() for result in results]
        return self.create("torch.operator", types, operands, {"name": name, **attributes})

    def integers(self, values: Sequence[int] | np.ndarray) -> ir.Value:
        return self._literal(np.array(values, np.int64), "si64")

    def floats(self, values: Sequence[float]) -> ir.Value:
        return self._literal(np.array(values, np.float32), "f32")

    def _literal(self, array: np.ndarray, dtype: str) -> ir.Value:
        data = ir.DenseElementsAttr.get(array, signless=False)
        result = TensorType(array.shape, dtype).as_torch()
        return self.create("torch.vtensor.literal", [result], attributes={"value": data}).result

    def pointwise(self, name: str, *operands: Any, dtype: str | None = None) -> ir.Value:
        """An op whose tensor operands broadcast. Its type is that of the last, unless `dtype` says."""
        types = [type_of(operand) for operand in operands if isinstance(operand, ir.Value)]
        rank = max(each.rank for each in types)
        padded = [(1,) * (rank - each.rank) + each.shape for each in types]
        shape = tuple(DYNAMIC if DYNAMIC in sizes else max(sizes) for sizes in zip(*padded, strict=True))
        return self.aten(name, TensorType(shape, dtype or types[-1].dtype), *operands)

    def add(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.pointwise("add.Tensor", left, right, 1)

    def convert(self, value: ir.Value, dtype: str) -> ir.Value:
        if type_of(value).dtype == dtype:
            return value
        return self.pointwise("to.dtype", value, DTYPE_CODES[dtype], False, False, None, dtype=dtype)

    def view(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        if shape_of(value) == tuple(shape):
            return value
        return self.aten("view", type_of(value).with_shape(shape), value, shape)

    def permute(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        if inner := produced_by(value, "aten.permute"):
            value, order = inner.operands[0], [literal(inner.operands[1])[axis] for axis in order]
        if [axis % len(order) for axis in order] == list(range(len(order))):
            return value
        result = type_of(value).with_shape([shape_of(value)[axis] for axis in order])
        return self.aten("permute", result, value, list(order))

    def slice(self, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        axis %= type_of(value).rank  # one form, so that equal slices of a weight are stored once
        return self.aten(
            "slice.Tensor", type_of(value).with_size(axis, end - start), value, axis, start, end, 1
        )

    def take(self, value: ir.Value, axis: int, indices: Sequence[int]) -> ir.Value:
        """`value` at `indices` along one axis, by the plainest operation that does it."""
        indices = [int(index) for index in indices]
        if indices == list(range(shape_of(value)[axis])):
            return value
        if indices == list(range(indices[0], indices[-1] + 1)):
            return self.slice(value, axis, indices[0], indices[-1] + 1)
        result = type_of(value).with_size(axis, len(indices))
        return self.aten("index_select", result, value, axis % result.rank, self.integers(indices))

    def cat(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if len(values) == 1:
            return values[0]
        size = sum(shape_of(value)[axis] for value in values)
        return self.aten("cat", type_of(values[0]).with_size(axis, size), list(values), axis)

    def linear(self, value: ir.Value, weight: ir.Value, bias: ir.Value | None) -> ir.Value:
        return self.aten("linear", type_of(value).with_size(-1, shape_of(weight)[0]), value, weight, bias)

    def to_builtin(self, value: ir.Value) -> ir.Value:
        return self.create("torch_c.to_builtin_tensor", [type_of(value).as_builtin()], [value]).result

    def from_builtin(self, value: ir.Value, result: TensorType) -> ir.Value:
        return self.create("torch_c.from_builtin_tensor", [result.as_torch()], [value]).result

    def index(self, value: int) -> ir.Value:
        attribute = ir.IntegerAttr.get(ir.IndexType.get(), value)
        return self.create("arith.constant", [ir.IndexType.get()], attributes={"value": attribute}).result

    def dynamic_sizes(self, builtin: ir.Value) -> list[ir.Value]:
        axes = [axis for axis in range(builtin.type.rank) if builtin.type.is_dynamic_dim(axis)]
        return [
            self.create("tensor.dim", [ir.IndexType.get()], [builtin, self.index(a)]).result for a in axes
        ]
