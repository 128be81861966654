"""Traces transformers' own model code, without a cache and without its weights."""

import inspect
import re
import traceback
import warnings
from pathlib import PurePath
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from kvpass.errors import KVPassError
from kvpass.frontend.experts import use_traceable_experts
from kvpass.frontend.hf_model import refusing

# The traced function's arguments. It returns the logits and the looked-up embeddings.
ARGUMENT_ROLES = ("embeddings", "positions", "tokens")
KEY_PREFIX = "model."

_EXAMPLE_LENGTH = 7
_IMPORTABLE = {torch.sym_max: torch.ops.prim.max.int, torch.sym_min: torch.ops.prim.min.int}


def _takes_positions(model: Any) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def check_default_positions(model: Any) -> None:
    """The runtime counts positions from 0, and some models start elsewhere when they are given none."""
    if not _takes_positions(model):
        return
    ids = torch.full((1, 2), model.get_input_embeddings().weight.shape[0] // 2)
    with torch.no_grad(), refusing("transformers cannot run the model"):
        own, counted = (
            model(ids, position_ids=each, use_cache=False).logits for each in (None, torch.arange(2)[None])
        )
    if not torch.allclose(own, counted, rtol=0, atol=0, equal_nan=True):
        raise KVPassError("the model does not count its positions from 0, which is not supported")


class _CacheLessCall(torch.nn.Module):
    """Calls the model with token ids, but swaps what it looks up for embeddings that are an argument.

    Passing `inputs_embeds` would not do: some models scale what they look up, but not what they are given.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, embeddings: Any, positions: Any, tokens: Any) -> tuple[Any, Any]:
        looked_up = []

        def swap(module: Any, arguments: Any, result: Any) -> Any:
            looked_up.append(result)
            return embeddings

        # Without a padding mask, transformers would read the positions as packed sequences.
        keywords = {"attention_mask": torch.ones(embeddings.shape[:2], dtype=torch.int64)}
        if _takes_positions(self.model):
            keywords["position_ids"] = positions
        with self.model.get_input_embeddings().register_forward_hook(swap):
            logits = self.model(input_ids=tokens, use_cache=False, **keywords).logits
        if len(looked_up) != 1:
            raise KVPassError(f"the model calls its input embedding {len(looked_up)} times, not once")
        return logits, looked_up[0]


def _hollow_model(config: Any) -> Any:
    """The model in f32, with real buffers, and parameters whose memory is never touched."""
    with refusing("transformers cannot build the model"), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        use_traceable_experts(model)
    # Untied: only the loaded model knows which weights really are the same.
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.nn.Parameter(torch.empty_like(parameter), requires_grad=False))
    return model.eval()


def _is_about_strides(guard: Any) -> bool:
    """torch asks whether a slice is all of its tensor, to know its strides. No value depends on those."""
    asker = getattr(guard.sloc.framework_loc, "filename", "")
    return guard.expr.func.__name__ == "Unequality" and PurePath(asker).is_relative_to(
        PurePath(torch.__file__).parent
    )


def _check_any_length(program: Any, context: int) -> None:
    """A trace follows one side of each `if` on the length, and is right only where they all agree."""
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
        candidates = {*range(2, 10), context, *(number + step for number in numbers for step in (-1, 0, 1))}
        for length in sorted(each for each in candidates if 2 <= each <= context):
            if not guard.expr.subs(dict.fromkeys(symbols, length)):
                raise KVPassError(
                    f"the model's code takes another path for {length} tokens than for {_EXAMPLE_LENGTH}"
                    + (f"; use --context {length - 1} or less" if length > _EXAMPLE_LENGTH else "")
                )


def _needs_functionalising(program: Any) -> bool:
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    mutating = [
        each for each in targets if isinstance(each, torch._ops.OpOverload) and each._schema.is_mutable
    ]
    return bool(mutating) or any(isinstance(each, torch._ops.HigherOrderOperator) for each in targets)


def _failure(error: Exception) -> KVPassError:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "transformers" in PurePath(frame.filename).parts
    ]
    where = f" (at {PurePath(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    reason = re.split(r"\n|\. ", str(error).strip())[0][:200]
    return KVPassError(f"cannot trace the model: {reason}{where}")


def trace(config: Any, context: int) -> Any:
    """An ExportedProgram for one sequence of any length up to `context`."""
    model = _hollow_model(config)
    width = model.get_input_embeddings().weight.shape[1]
    example = (
        torch.zeros(1, _EXAMPLE_LENGTH, width),
        torch.arange(_EXAMPLE_LENGTH)[None],
        torch.zeros(1, _EXAMPLE_LENGTH, dtype=torch.int64),
    )
    shapes = [{1: torch.export.Dim.AUTO}] * len(example)
    with refusing("cannot trace the model"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            program = torch.export.export(_CacheLessCall(model), example, dynamic_shapes=shapes)
        except Exception as error:
            raise _failure(error) from error
        _check_any_length(program, context)
        if _needs_functionalising(program):
            program = program.run_decompositions({})
    if changed := list(program.graph_signature.buffers_to_mutate.values()):
        name = changed[0].removeprefix(KEY_PREFIX)
        raise KVPassError(
            f"cannot export a model that rewrites {name} as it runs, as RoPE that depends on the length does"
        )
    # Checks on types and sizes have no users, and would keep their operands alive in both functions.
    for node in list(program.graph.nodes):
        if str(node.target).startswith(("aten._assert_", "aten.sym_constrain_")):
            program.graph.erase_node(node)
        elif node.target in _IMPORTABLE:
            node.target = _IMPORTABLE[node.target]
    return program
