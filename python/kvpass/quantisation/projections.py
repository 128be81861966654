"""Which of a model's weights are projections, and whether they are transposed. Needs no import of torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Projection:
    name: str  # of its module; stacked experts have that of their first, as if each were a module
    weight: Any
    is_transposed: bool  # it is [inputs, outputs]

    @property
    def is_router(self) -> bool:
        return self.name.endswith((".gate", "router"))


def class_names(module: Any) -> list[str]:
    return [each.__name__ for each in type(module).__mro__]


def _is_stack_of_experts(module: Any) -> bool:
    stacks = {name for name, each in module.named_parameters(recurse=False) if each.dim() == 3}
    return hasattr(module, "is_transposed") or stacks == {"gate_up_proj", "down_proj"}


def is_transposed(module: Any) -> bool:
    """Experts outside transformers' registry do not say, but only one way round fits both their shapes."""
    if module is None or not _is_stack_of_experts(module):
        return "Conv1D" in class_names(module)
    if hasattr(module, "is_transposed"):
        return bool(module.is_transposed)
    return bool(module.gate_up_proj.shape[2] == 2 * module.down_proj.shape[1])


def text_projections(model: Any) -> Iterator[Projection]:
    """Those of the text model, the output head among them."""
    has_towers = model.config.get_text_config(decoder=True) is not model.config
    of_text = {*(model.get_decoder() if has_towers else model).modules(), model.get_output_embeddings()}
    for name, module in model.named_modules():
        if module not in of_text:
            continue
        if {"Linear", "Conv1D"} & set(class_names(module)):
            yield Projection(name, module.weight, is_transposed(module))
        elif _is_stack_of_experts(module):
            for own, weight in module.named_parameters(recurse=False):
                if weight.dim() == 3:
                    first = f"{name}.0.{own.replace('gate_up', 'gate')}"
                    yield Projection(first, weight, is_transposed(module))
