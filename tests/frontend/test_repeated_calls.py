"""A trace that copies repeated calls is the one that torch would have made."""

import re
from contextlib import nullcontext

import pytest
import torch

from kvpass.frontend import repeated_calls, trace
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.frontend.programs import export_program
from kvpass.frontend.repeated_calls import RepeatedCalls
from kvpass.frontend.skeleton import build_skeleton
from support.families import FAMILIES

QUICK = ("llama", "gemma2")


def described(program):
    """Each tensor op with its operands, type and source lines. A size is its value, however it was found."""
    names = {}

    def name(node):
        value = node.meta.get("val")
        return str(value) if isinstance(value, torch.SymInt) else names.setdefault(node, f"%{len(names)}")

    return [
        (
            name(node),
            str(node.target),
            str(torch.fx.map_arg((node.args, node.kwargs), name)),
            str(node.meta.get("val")),
            re.findall(r'(\w+\.py)", line (\d+)', node.stack_trace or "")[-1:],
        )
        for node in program.graph.nodes
        if not isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
    ]


@pytest.fixture
def copied(monkeypatch):
    """The ops of the nodes that were copied."""
    targets, repeat = [], repeated_calls._Call.repeat

    def watched(call, *arguments):
        targets.extend(str(node.target) for node in call.nodes)
        return repeat(call, *arguments)

    monkeypatch.setattr(repeated_calls._Call, "repeat", watched)
    return targets


def with_repeated_layers(config):
    """A tiny hybrid has one layer of each kind, which leaves no layer to copy."""
    if "text_config" in config:
        return config | {"text_config": with_repeated_layers(config["text_config"])}
    if "attn_layer_period" in config:
        return config | {"num_hidden_layers": 2 * config["attn_layer_period"]}
    if {"linear_attention", "conv", "mamba"} & set(kinds := config.get("layer_types", ())):
        return config | {"layer_types": 2 * kinds, "num_hidden_layers": 2 * len(kinds)}
    return config


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.full) for name in FAMILIES]
)
def test_a_familys_graph_is_unchanged(tiny, family, copied, monkeypatch):
    model_type, config = FAMILIES[family]
    checkpoint = find_checkpoint(tiny(model_type, **with_repeated_layers(config)))
    model = build_skeleton(checkpoint, stops_at_rope_switch=True)
    quick, _ = trace.trace(model, 20, 20)
    assert len(copied) > len(quick.graph.nodes) / 10
    monkeypatch.setattr(trace, "RepeatedCalls", nullcontext)
    assert described(quick) == described(trace.trace(model, 20, 20)[0])


class Loop(torch.nn.Module):
    """Calls `step` from one line, so that only its arguments tell one call from another."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x, y):
        state, results = {}, []
        with RepeatedCalls():
            for turn in range(4):
                results.append(self.step(x + turn, y * turn, turn, state))
        return results


def changed_in_place(x, y, turn, state):
    result = x.sin()
    if turn == 1:
        result.unsqueeze_(0)
    return result.add_(y)


def changed_through_a_view(x, y, turn, state):
    x.transpose(0, 1)[turn].mul_(3)
    x.contiguous().float().add_(1)
    return x


def copied_from_an_earlier_result(x, y, turn, state):
    result = x.cos()
    if turn:
        result[:, 1:] = state["last"][:, :-1]
    state["last"] = result
    return result


def under_autocast_by_turns(x, y, turn, state):
    with torch.autocast("cpu", enabled=turn == 2):
        return x @ y.T


STEPS = {
    "a number that differs": lambda x, y, turn, state: x * (1 / (turn + 1)),
    "equal numbers of other types": lambda x, y, turn, state: x.long() * [1, 1.0, True, 1][turn],
    "the sign of zero": lambda x, y, turn, state: 1 / (x * [0.0, -0.0][turn % 2]),
    "a keyword that differs": lambda x, y, turn, state: x.sum(dim=turn % 2),
    "one operand twice": lambda x, y, turn, state: x - (y if turn % 2 else x),
    "another type": lambda x, y, turn, state: x.to([torch.int32, torch.float32][turn % 2]).add(1),
    "other strides": lambda x, y, turn, state: (x.T.contiguous().T if turn % 2 else x).contiguous().view(-1),
    "another length": lambda x, y, turn, state: x.new_ones(x.shape[0] + turn % 2),
    "other constants": lambda x, y, turn, state: x * (torch.tensor(turn) + 1).item(),
    "a length that depends on values": lambda x, y, turn, state: x[x > 2].exp(),
    "the first turn's result": lambda x, y, turn, state: state.setdefault("shared", x.exp()) * y,
    "several results": lambda x, y, turn, state: torch.sub(*x.chunk(2, 1)),
    "in place": changed_in_place,
    "through a view": changed_through_a_view,
    "from an earlier result": copied_from_an_earlier_result,
    "autocast": under_autocast_by_turns,
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_calls_that_only_look_alike(step):
    torch.manual_seed(0)
    model, shapes = Loop(step), [{0: torch.export.Dim.AUTO}] * 2
    program = export_program(model, (torch.randn(7, 4), torch.randn(7, 4)), shapes)
    inputs = torch.randn(9, 4), torch.randn(9, 4)
    torch.testing.assert_close(program.module()(*inputs), model(*inputs), rtol=0, atol=0)


def test_each_copy_of_a_random_op_is_drawn_again(copied):
    program = export_program(Loop(lambda x, *_: torch.rand_like(x)), (torch.ones(3), torch.ones(3)))
    assert copied.count("aten.rand_like.default") == 3
    assert len({tuple(each.tolist()) for each in program.module()(torch.ones(3), torch.ones(3))}) == 4
