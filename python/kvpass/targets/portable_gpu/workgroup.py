"""What a kernel's threads share: workgroup memory and reductions. None assumes a subgroup size."""

from collections.abc import Callable, Mapping
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import memref

from kvpass.ir.dispatch import Binding
from kvpass.ir.loops.buffers import Array, Buffers, read_id
from kvpass.ir.loops.scalars import Scalar, for_loop, if_then, mlir_type

THREADS = 128  # the most that every Vulkan device allows
_FAN_IN = 16


class Workgroup(Buffers):
    memref_layout = ""  # a GPU module's bindings are never merged

    def __init__(
        self,
        function: ir.Operation,
        bindings: Mapping[str, Binding],
        constants: Mapping[str, float],
        converts_f16: bool,
    ) -> None:
        self.converts_f16 = converts_f16
        self.thread = read_id("gpu.thread_id", ir.Attribute.parse("#gpu.dim<x>"))
        self.z = read_id("stream.dispatch.workgroup.id", ir.IntegerAttr.get(ir.IndexType.get(), 2))
        self._shared: dict[str, Array] = {}
        super().__init__(function, bindings, constants)

    def shared(self, name: str, count: int) -> Array:
        """Floats in shared memory. A name is one allocation, so every request must give the same count."""
        memory = mlir_type(f"memref<{count}xf32, #gpu.address_space<workgroup>>")
        if name not in self._shared:
            with self._prologue:
                self._shared[name] = Array(memref.alloc(memory, [], []))
        assert self._shared[name].memory.type == memory, f"shared memory {name!r} has another size"
        return self._shared[name]

    def barrier(self) -> None:
        ir.Operation.create("gpu.barrier")

    def reduce(self, value: Scalar, combine: Callable[[Scalar, Scalar], Scalar] = Scalar.__add__) -> Scalar:
        """Reduces one value from each thread, and returns the result to all of them."""
        values = self.shared("reduced values", THREADS)
        parts = self.shared("reduced parts", THREADS // _FAN_IN)

        def combined(array: Array, first: Any, count: int) -> Scalar:
            def step(at: Scalar, so_far: Scalar) -> list[Scalar]:
                return [combine(so_far, array[first + at])]

            return for_loop(1, count, 1, [array[first]], step)[0]

        values[self.thread] = value
        self.barrier()
        with if_then(self.thread < THREADS // _FAN_IN):
            parts[self.thread] = combined(values, self.thread * _FAN_IN, _FAN_IN)
        self.barrier()
        return combined(parts, 0, THREADS // _FAN_IN)
