"""Scales follow their weights through any move, and are packed without a copy for each element."""

import pytest
import torch

from kvpass.quantisation.config import AT_EXPORT
from kvpass.quantisation.fitting import quantise
from kvpass.quantisation.packing import PANEL, arrange, pack, split
from kvpass.quantisation.scale_groups import ScaleGroups
from kvpass.quantisation.tensor import QuantisedTensor, plain

pad = torch.nn.functional.pad
PLACES = torch.tensor([70, 3, 3, 64, 95, 31, 32, 0])
# Each of [64, 96], and whether the scales stay one for each group.
MOVES = {
    "rows": (lambda x: x.index_select(0, PLACES // 2), True),
    "columns": (lambda x: x.index_select(-1, PLACES), True),
    "a cut inside groups": (lambda x: x[:, 20:70], True),
    "a split of columns": (lambda x: x.split([40, 56], 1)[1], True),
    "a split of rows": (lambda x: x.split(24)[2], True),
    "turned twice": (lambda x: x.t()[8:].mT, True),
    "turned and cut": (lambda x: x.t()[8:, 3:], True),
    "heads": (lambda x: x.view(4, 16, 96).permute(2, 0, -2).select(1, 3), True),
    "stacked": (
        lambda x: torch.stack([x, x.index_select(0, torch.arange(64).flip(0))], -1).unbind(0)[5],
        True,
    ),
    "joined and padded": (lambda x: pad(torch.cat([x, x[:8]]), (0, 0, 0, 5)), True),
    "one group": (lambda x: x[:1, :1].unsqueeze(0).squeeze(0), True),
    "columns joined": (lambda x: torch.cat([x, x], 1), False),
    "unlike groups joined": (lambda x: torch.cat([x[:, 8:], x[:, :-8]]), False),
    "columns padded": (lambda x: pad(x, (3, -3)), False),
    "columns as heads": (lambda x: x.view(64, 2, 48).transpose(0, 1), False),
    "one column": (lambda x: x.select(1, 40), False),
    "expanded": (lambda x: x[:1].expand(3, 96), False),
}


def quantised(weights, *shape):
    return quantise("w", torch.randn(*shape, generator=torch.Generator().manual_seed(0)), AT_EXPORT[weights])


def by_element(tensor):
    """The same, but with no knowledge of its groups."""
    return QuantisedTensor(tensor.shape, tensor.dtype, tensor.scheme, tensor.plane, None)


@pytest.mark.parametrize("name", MOVES)
def test_scales_follow_a_move(name):
    (move, stays_grouped), matrix = MOVES[name], quantised("int4", 64, 96)
    moved = move(matrix)
    assert (moved.groups is not None) == stays_grouped
    assert torch.equal(plain(moved), move(plain(matrix)))


@pytest.mark.parametrize("weights", AT_EXPORT)
@pytest.mark.parametrize("columns", [torch.arange(200), torch.arange(20, 170), torch.arange(200) * 7 % 200])
def test_packing_by_group_is_packing_by_element(weights, columns, monkeypatch):
    matrices = quantised(weights, 2, 64, 200).index_select(2, columns)
    expected = pack(by_element(matrices), arrange(by_element(matrices)))
    monkeypatch.delattr(ScaleGroups, "spread")
    assert torch.equal(pack(matrices, arrange(matrices)), expected)


@pytest.mark.parametrize("weights", AT_EXPORT)
def test_the_layout_of_a_panel(weights):
    matrices = quantised(weights, 1, 2 * PANEL, 4096)  # more words than are made at once
    arrangement = arrange(matrices)
    layout, parts = arrangement.layout, split(matrices, arrangement)
    codes = matrices.plane("codes").view(*parts["words"].shape, -1).long() % 2**layout.bits
    assert torch.equal(parts["words"], (codes << torch.tensor(layout.shifts)).sum(-1).int())
    last = [parts[name][0, PANEL:, -1] for name in ("scales", "zeros", "words") if name in parts]
    expected = torch.cat([each.movedim(0, -1).flatten().contiguous().view(torch.int32) for each in last])
    assert torch.equal(pack(matrices, arrangement)[0, -len(expected) :], expected)


@pytest.mark.parametrize("weights", AT_EXPORT)
def test_every_batch_of_a_large_matrix_is_rounded_well(weights):
    matrix = torch.randn(300, 1000, generator=torch.Generator().manual_seed(0))
    matrix *= torch.arange(1, 301)[:, None]
    errors = (plain(quantise("w", matrix, AT_EXPORT[weights])) - matrix).norm(dim=1) / matrix.norm(dim=1)
    assert errors.max() < {"int8": 0.007, "int4": 0.085}[weights]
