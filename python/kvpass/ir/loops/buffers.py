"""A kernel's buffers and constants, and its workgroup's id."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, memref, vector

from kvpass.ir.dispatch import Binding
from kvpass.ir.loops.scalars import Scalar, mlir_type, scalar
from kvpass.ir.pools import PAGE_COUNTS, SLOTS, STRIDE

_ELEMENT_BYTES = {"f32": 4, "i32": 4, "i16": 2, "i8": 1, "vector<4xi32>": 16}


@dataclass(frozen=True)
class Array:
    memory: ir.Value

    def __getitem__(self, index: Any) -> Scalar:
        return Scalar(memref.load(self.memory, [scalar(index).as_index()]))

    def __setitem__(self, index: Any, value: Any) -> None:
        memref.store(scalar(value).value, self.memory, [scalar(index).as_index()])

    def lanes(self, index: Scalar) -> list[Scalar]:
        """The lanes of one element, in an array of vectors."""
        loaded = self[index].value
        return [Scalar(vector.extract(loaded, [], [lane])) for lane in range(loaded.type.shape[0])]


def read_id(name: str, dimension: ir.Attribute) -> Scalar:
    index = ir.Operation.create(name, [ir.IndexType.get()], attributes={"dimension": dimension}).result
    return Scalar(index).cast(arith.index_castui, "i32")


class Buffers:
    """Made at the start of a kernel's function, whose arguments are its bindings and then its sizes."""

    memref_layout = ", strided<[1], offset: ?>"  # IREE may merge bindings, and pass their offsets

    def __init__(
        self, function: ir.Operation, bindings: Mapping[str, Binding], constants: Mapping[str, float]
    ) -> None:
        self.constants = SimpleNamespace(**constants)
        arguments = list(function.regions[0].blocks[0].arguments)
        self._bindings = {
            name: (each, bindings[name]) for name, each in zip(bindings, arguments, strict=False)
        }
        self.sizes = [Scalar(each).cast(arith.index_castui, "i32") for each in arguments[len(bindings) :]]
        self.x, self.y = (
            read_id("stream.dispatch.workgroup.id", ir.IntegerAttr.get(ir.IndexType.get(), axis))
            for axis in (0, 1)
        )
        self._prologue = ir.InsertionPoint(self.y.value.owner)
        self._arrays: dict[tuple[str, str], Array] = {}  # by name and element type

    def has(self, name: str) -> bool:
        return name in self._bindings

    def buffer(self, name: str, element: str = "f32") -> Array:
        if (name, element) not in self._arrays:
            _, binding = self._bindings[name]
            with self._prologue:
                count = scalar(binding.size // _ELEMENT_BYTES[element])
                count = count if binding.per is None else count * self.sizes[binding.per]
                self._arrays[name, element] = self.sized_buffer(name, element, count)
        return self._arrays[name, element]

    def sized_buffer(self, name: str, element: str, count: Scalar | int) -> Array:
        """A buffer whose size is chosen when the module loads."""
        operands = [self._bindings[name][0], scalar(0).as_index(), scalar(count).as_index()]
        return Array(
            ir.Operation.create(
                "stream.binding.subspan", [mlir_type(f"memref<?x{element}{self.memref_layout}>")], operands
            ).result
        )

    def load_i64(self, name: str, index: Any) -> Scalar:
        """An element of an i64 buffer as an unsigned i32, which saturates. Vulkan may have no i64."""
        words = self.buffer(name, "i32")
        return words[index * 2 + 1].equals(0).select(words[index * 2], 2**32 - 1)

    def store_i64(self, name: str, index: Any, value: Scalar) -> None:
        words = self.buffer(name, "i32")
        words[index * 2], words[index * 2 + 1] = value, 0 - (value >> 31)

    def page_table(self) -> Array:
        header, pools = self.sized_buffer("table", "i32", PAGE_COUNTS), self.constants.pools
        return self.sized_buffer(
            "table", "i32", header[SLOTS] * header[STRIDE] * pools + (PAGE_COUNTS + pools)
        )
