"""Traces the model's own code for text, without a cache and without its weights."""

import inspect
from collections.abc import Container
from pathlib import PurePath
from typing import Any

import torch

from kvpass.errors import KVPassError
from kvpass.frontend.hf_model import refusing
from kvpass.frontend.programs import export_program
from kvpass.frontend.recurrence import traceable_recurrence
from kvpass.frontend.repeated_calls import RepeatedCalls
from kvpass.ir.diagnostics import WAY_OUT
from kvpass.quantisation.tensor import QuantisedTensor

# The traced function's arguments. It returns the logits and the looked-up embeddings.
ARGUMENT_ROLES = ("embeddings", "positions", "tokens")

_EXAMPLE_LENGTH = 7


class LengthBranchError(KVPassError):
    """The model's code branches on the length, within the context."""


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _noise_like(weight: Any, dtype: torch.dtype) -> Any:
    """A strided stand-in that takes no memory. Unpacking or widening every weight would take minutes."""
    noise = torch.randn(sum(weight.shape), generator=torch.Generator().manual_seed(0)) / max(weight.shape)
    return noise.to(torch.promote_types(weight.dtype, dtype)).as_strided(weight.shape, [1] * weight.dim())


def takes_plain_positions(model: Any) -> bool:
    """Whether the model's default positions are 0, 1, 2... If not, the code that makes them is traced."""
    if not _takes(model, "position_ids"):
        return False
    ids = torch.full((1, 2), model.get_input_embeddings().weight.shape[0] // 2)
    dtype = model.config.dtype  # a checkpoint of several types has matrices that are narrower
    noise = {
        key: _noise_like(each, dtype)
        for key, each in model.named_parameters()
        if isinstance(each, QuantisedTensor) or (each.dim() > 1 and each.itemsize < dtype.itemsize)
    }
    with torch.no_grad(), refusing("transformers cannot run the model"):
        own, counted = (
            torch.func.functional_call(model, noise, ids, {"position_ids": each, "use_cache": False}).logits
            for each in (None, torch.arange(2)[None])
        )
    return torch.allclose(own, counted, rtol=0, atol=0, equal_nan=True)


class _CacheLessCall(torch.nn.Module):
    """Calls the model with token ids, but swaps what it looks up for embeddings that are an argument.

    Passing `inputs_embeds` would not do: some models scale what they look up, but not what they are given.
    """

    def __init__(self, model: Any, gives_positions: bool = True) -> None:
        super().__init__()
        self.model, self.gives_positions = model, gives_positions

    def forward(self, embeddings: Any, positions: Any, tokens: Any) -> tuple[Any, Any]:
        looked_up = []

        def swap(module: Any, arguments: Any, result: Any) -> Any:
            looked_up.append(result)
            return embeddings.clone()  # some models go on to change it in place

        # Without a padding mask, transformers would read the positions as packed sequences.
        padding = torch.ones(embeddings.shape[:2], dtype=torch.int64)
        offered = {"attention_mask": padding} | ({"position_ids": positions} if self.gives_positions else {})
        keywords = {name: value for name, value in offered.items() if _takes(self.model, name)}
        with self.model.get_input_embeddings().register_forward_hook(swap), RepeatedCalls():
            logits = self.model(input_ids=tokens, use_cache=False, **keywords).logits
        if len(looked_up) != 1:
            raise KVPassError(f"the model calls its input embedding {len(looked_up)} times, not once")
        return logits, looked_up[0]


def _is_about_strides(guard: Any) -> bool:
    """torch asks whether a slice is all of its tensor, to know its strides. No value depends on those."""
    asker = getattr(guard.sloc.framework_loc, "filename", "")
    return guard.expr.func.__name__ == "Unequality" and PurePath(asker).is_relative_to(
        PurePath(torch.__file__).parent
    )


def _asked_at(guard: Any) -> str:
    frame = guard.sloc.framework_loc
    return f" (at {PurePath(frame.filename).name}:{frame.lineno})" if hasattr(frame, "filename") else ""


def _longest_traced(program: Any, context: int, longest: int) -> int:
    """A trace follows one side of each `if` on the length, and is right only where they all agree.

    That must hold up to `context`. Returns how far it does, up to `longest`.
    """
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in ARGUMENT_ROLES]
    lengths = [each.shape[1] for each in inputs]
    if not all(isinstance(length, torch.SymInt) for length in lengths):
        raise KVPassError(
            "the model's code fixes the number of tokens, so one trace cannot serve all lengths"
        )
    for guard in lengths[0].node.shape_env.guards:
        if _is_about_strides(guard):
            continue
        symbols = list(guard.expr.free_symbols)
        numbers = [abs(int(number)) for number in guard.expr.atoms() if number.is_Integer]
        candidates = {
            *range(2, 10),
            context,
            longest,
            *(number + step for number in numbers for step in (-1, 0, 1)),
        }
        for length in sorted(each for each in candidates if 2 <= each <= longest):
            if guard.expr.subs(dict.fromkeys(symbols, length)):
                continue
            if length > context:
                longest = min(longest, max(each for each in candidates if each < length))
            else:
                raise LengthBranchError(
                    f"the model's code takes another path for {length} tokens than for {_EXAMPLE_LENGTH}"
                    + f"{_asked_at(guard)}, and kvpass follows only one"
                    + (
                        f"; use --context {length - 1} or less"
                        if length > _EXAMPLE_LENGTH
                        else f"; {WAY_OUT}"
                    )
                )
    return longest


def trace(
    model: Any,
    context: int,
    longest: int,
    understood: Container[str] | None = None,
    gives_positions: bool = True,
) -> tuple[Any, int]:
    """An ExportedProgram for one sequence, and the most tokens that it holds for: `context` to `longest`."""
    width = model.get_input_embeddings().weight.shape[1]
    example = (
        torch.zeros(1, _EXAMPLE_LENGTH, width),
        torch.arange(_EXAMPLE_LENGTH)[None],
        torch.zeros(1, _EXAMPLE_LENGTH, dtype=torch.int64),
    )
    shapes = [{1: torch.export.Dim.AUTO}] * len(example)
    limits: list[int] = []
    with traceable_recurrence(model):
        program = export_program(
            _CacheLessCall(model, gives_positions),
            example,
            shapes,
            lambda found: limits.append(_longest_traced(found, context, longest)),
            understood,
        )
    return program, limits[0]
