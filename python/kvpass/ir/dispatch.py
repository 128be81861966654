"""`flow.dispatch` of an executable that we define ourselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.devices import affinity
from kvpass.ir.tensors import TensorType, is_tensor


@dataclass(frozen=True)
class Binding:
    size: int  # in bytes
    per: int | None = None  # which of the call's sizes that is multiplied by; the first is the token count

    @staticmethod
    def of(tensor: ir.Type) -> "Binding":
        size = prod(max(extent, 1) for extent in tensor.shape) * tensor.element_type.width // 8
        return Binding(size, None if tensor.has_static_shape else 0)


class Dispatch:
    """The first input has a row per token. A dynamic size is the token count, unless `sizes` has it."""

    def __init__(
        self,
        builder: Builder,
        inputs: Mapping[str, ir.Value | None],
        outputs: Mapping[str, TensorType],
        changed: Sequence[str],
        sizes: Mapping[str, ir.Value],
    ) -> None:
        self._builder, self._outputs, self._changed, self._sizes = builder, outputs, changed, sizes
        self._bound = {
            name: builder.to_builtin(value) if is_tensor(value) else value
            for name, value in inputs.items()
            if value is not None
        }
        self._types = {name: value.type for name, value in self._bound.items()}
        self._types |= {name: output.as_builtin() for name, output in outputs.items()}
        first = next(iter(self._bound.values()))
        (self.tokens,) = builder.dynamic_sizes(first) or [builder.index(prod(first.type.shape[:-1]))]

    @property
    def bindings(self) -> dict[str, Binding]:
        return {name: Binding.of(tensor) for name, tensor in self._types.items()}

    def build(self, executable: str, entry: str, workload: Sequence[ir.Value]) -> list[ir.Value]:
        """Returns the outputs, then the inputs that are changed in place."""

        def dynamic_sizes(names: Sequence[str]) -> list[ir.Value]:
            return [
                self._sizes.get(name, self.tokens) for name in names if not self._types[name].has_static_shape
            ]

        builder, given, results = self._builder, list(self._bound), [*self._outputs, *self._changed]
        groups = [
            workload,
            [*self._bound.values(), self.tokens],
            dynamic_sizes(given),
            dynamic_sizes(results),
        ]
        tied = [-1] * len(self._outputs) + [given.index(name) for name in self._changed]
        attributes = {
            "entry_points": [ir.SymbolRefAttr.get([executable, entry])],
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(group) for group in groups]),
            "tied_operands": [ir.IntegerAttr.get(ir.IndexType.get(), each) for each in tied],
            "stream.affinity": affinity(builder.device),
        }
        operands = [each for group in groups for each in group]
        types = [self._types[name] for name in results]
        made = list(builder.create("flow.dispatch", types, operands, attributes).results)
        return [*map(builder.from_builtin, made, self._outputs.values()), *made[len(self._outputs) :]]
