"""Runs a module in PyTorch, an op at a time, with only one block of weights in f32 at once.

Several variants, such as cache types, run together. They differ in how attention and projections round
their inputs. A value that is the same in all of them is computed once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, Attention, decoder_function
from kvpass.ir.evaluate import evaluate_op
from kvpass.ir.experts import EXPERT_LINEAR, PROJECTIONS
from kvpass.ir.graph import ancestors, block_of, functions, name_of, ops_in, terminator
from kvpass.ir.parameters import PARAMETER, key_of
from kvpass.ir.signature import EMBEDDER, roles
from kvpass.ir.symbols import symbol_name
from kvpass.quantisation.tensor import plain, with_planes_kept

_BLOCK_ELEMENTS = 2**20  # of a weight; in f32, they stay in a CPU's cache


@dataclass(frozen=True)
class Variant:
    # (layer, op, query, key, value, sinks) gives the op's result. Only layers with a cache are numbered.
    attend: Callable[[int, Attention, Any, Any, Any, Any], torch.Tensor]
    # (op, first operand) gives what a projection or a matmul takes in that operand's place.
    projection_input: Callable[[ir.Operation, torch.Tensor], torch.Tensor] = lambda op, rows: rows


def attention_weights(attention: Attention, query: Any, key: Any, sinks: Any) -> torch.Tensor:
    """The softmax of causal attention within one sequence."""
    heads, places = list(attention.head_map), torch.arange(query.shape[2])
    scores, distance = query @ key[:, heads].mT * attention.scale, places[:, None] - places
    if attention.soft_cap:
        scores = (scores / attention.soft_cap).tanh() * attention.soft_cap
    if attention.slopes:
        scores = scores - torch.tensor(attention.slopes)[:, None, None] * distance
    reach = places[:, None] % attention.window + 1 if attention.chunked else attention.window or len(places)
    scores = scores.masked_fill((distance < 0) | (distance >= reach), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return torch.softmax(scores, -1)[..., : len(places)]


def attend(attention: Attention, query: Any, key: Any, value: Any, sinks: Any) -> torch.Tensor:
    values: torch.Tensor = value[:, list(attention.head_map), :, : attention.value_width]
    return attention_weights(attention, query, key, sinks) @ values


def _project(rows: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    # With the weight on the left, BLAS packs the few rows and not the weight.
    columns = rows.reshape(-1, rows.shape[-1]).T.contiguous()
    result = torch.empty(len(weight), rows[..., 0].numel())
    weight, step = with_planes_kept(weight), max(_BLOCK_ELEMENTS // weight.shape[1], 1)
    for start in range(0, len(weight), step):
        torch.mm(plain(weight[start : start + step]).float(), columns, out=result[start : start + step])
    if bias is not None:
        result += bias.float()[:, None]
    return result.T.reshape(*rows.shape[:-1], -1)


def _project_by_expert(rows: Any, weight: torch.Tensor, bias: Any, experts: torch.Tensor) -> torch.Tensor:
    rows, result = rows.expand(*experts.shape, -1), torch.zeros(*experts.shape, weight.shape[1])
    weight = with_planes_kept(weight)
    for expert in experts.unique().clamp(0, len(weight) - 1).tolist():  # a NaN chooses anything
        if (chosen := experts == expert).any():
            result[chosen] = _project(rows[chosen], weight[expert], None if bias is None else bias[expert])
    return result


def _run(op: ir.Operation, operands: list[list[Any]]) -> list[Any]:
    """Each operand, and the result, has one value for each variant or one for all."""
    name, count = name_of(op), max(map(len, operands), default=1)
    if name in ("aten.linear", EXPERT_LINEAR) and len(operands[1]) == len(operands[2]) == 1:
        rows, (weight,), (bias,), *experts = operands
        stacked = [torch.cat(each * (count // len(each))) for each in (rows, *experts)]
        project: Any = _project_by_expert if experts else _project
        return list(project(stacked[0].float(), weight, bias, *stacked[1:]).chunk(count))
    if name == "aten.embedding" and count == 1:
        (table,), (ids,) = operands[:2]
        return [plain(table.index_select(0, ids.flatten())).float().unflatten(0, ids.shape)]
    return [evaluate_op(op, [each[variant % len(each)] for each in operands]) for variant in range(count)]


def _run_function(
    function: ir.Operation,
    arguments: dict[str | None, torch.Tensor],
    read_parameter: Callable[[str], torch.Tensor],
    variants: Sequence[Variant],
) -> list[torch.Tensor]:
    (result,), layers = terminator(function).operands, 0
    needed = set(ancestors([result]))
    ops = [op for op in ops_in(function) if op in needed]
    last_users = {operand: op for op in ops for operand in op.operands}
    given = zip(block_of(function).arguments, roles(function), strict=True)
    values = {argument: [arguments[role]] for argument, role in given}
    for op in ops:
        if name_of(op) == PARAMETER:
            found = [read_parameter(key_of(op))]
        elif name_of(op) == ATTENTION:
            attention = Attention.read(op)
            inputs = [values.get(each, [None]) for each in (*list(op.operands)[:3], attention.sinks)]
            layer = layers if attention.reads_layer is None else attention.reads_layer
            found = [
                variant.attend(layer, attention, *(each[number % len(each)] for each in inputs))
                for number, variant in enumerate(variants)
            ]
            layers += attention.reads_layer is None
        elif name_of(op) in (*PROJECTIONS, "aten.matmul") and variants:
            rows, *others = (values[operand] for operand in op.operands)
            taken = [each.projection_input(op, rows[at % len(rows)]) for at, each in enumerate(variants)]
            found = _run(op, [taken[:1] if all(each is taken[0] for each in taken) else taken, *others])
        else:
            found = _run(op, [values[operand] for operand in op.operands])
        by_result = map(list, zip(*found, strict=True)) if len(op.results) > 1 else [found]
        values.update(zip(op.results, by_result, strict=True))
        for operand in op.operands:
            if last_users[operand] == op:
                values.pop(operand, None)
    return values[result]


@torch.no_grad()
def logits_of(
    module: ir.Operation,
    ids: list[int],
    read_parameter: Callable[[str], torch.Tensor],
    variants: Sequence[Variant],
) -> list[torch.Tensor]:
    """`[tokens, vocabulary]` for each variant, of a module on one device whose masks have been replaced."""
    embedder = next(each for each in functions(module) if symbol_name(each) == EMBEDDER)
    (embeddings,) = _run_function(embedder, {"tokens": torch.tensor([ids])}, read_parameter, [])
    places = torch.arange(len(ids))
    arguments: Any = {"embeddings": embeddings, "positions": places[None], "indices": places}
    return [each[0] for each in _run_function(decoder_function(module), arguments, read_parameter, variants)]
