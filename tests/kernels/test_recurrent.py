"""The convolution and the scans, against one pass over each whole sequence."""

import random
from itertools import count

import pytest
import torch
from torch.nn import functional

from kvpass.cache_spec import STATE_ENTRIES
from kvpass.ir.recurrent_reference import convolve, scan
from kvpass.targets.kernels.abi import CONVOLVE, MAX_STATE_ROWS, SCAN, Activation
from support.buffers import as_tensor, fenced, unwritten

LENGTH, SLOTS, PAGES = 23, 2, 5


class States:
    """Both slots have the same tokens. Pages hold NaN until they are written."""

    def __init__(self, run_kernel, kernel, by_token, fixed, constants, floats, expected):
        self.run, self.kernel, self.by_token, self.fixed, self.expected = (
            run_kernel,
            kernel,
            by_token,
            fixed,
            expected,
        )
        self.constants, self.state = constants | {"pool": 1, "pools": 2}, unwritten(PAGES, floats)
        self.workgroups = (1 + 4 * number % 15 for number in count())

    def call(self, slots, indices, *entries):
        tables = torch.zeros(SLOTS, 2, STATE_ENTRIES, dtype=torch.int32)
        for table, own in zip(tables, entries, strict=False):
            table[1, : len(own)] = torch.tensor(own)
        header = torch.tensor([SLOTS, LENGTH, STATE_ENTRIES, 0, PAGES], dtype=torch.int32)
        given = {
            name: each[torch.tensor(indices) % LENGTH] for name, each in self.by_token.items()
        } | self.fixed
        given |= {"slots": torch.tensor(slots), "indices": torch.tensor(indices)}
        given["table"] = torch.cat([header, tables.flatten()])
        out = unwritten(len(slots), self.expected[0].numel())
        buffers = {name: fenced(each) for name, each in given.items()} | {"state": self.state, "out": out}
        self.run(self.kernel, buffers, self.constants, len(slots), next(self.workgroups))
        return as_tensor(out, len(slots), *self.expected.shape[1:])

    def check(self):
        whole = self.call([0] * LENGTH, range(LENGTH), [3, 9, 1, 2, 0, LENGTH, 4])
        torch.testing.assert_close(whole, self.expected.float(), rtol=1e-5, atol=2e-5)
        pages = as_tensor(self.state, PAGES, -1)
        assert pages[4].equal(pages[3])
        # Each goes on from a snapshot, in turns, and then from its running page.
        for slots, indices, entries in [
            ([0, 1, 0, 1, 1], [9, 2, 10, 3, 4], ([3, 9, 1], [2, 2, 0])),
            ([1], [5], ([3], [2])),
            ([1] * 17 + [0], [*range(6, LENGTH), 11], ([3], [2])),
        ]:
            assert self.call(slots, indices, *entries).equal(whole[indices])
        assert pages[2].equal(pages[4])
        before = pages.clone()
        assert not self.call([2, -1, 0, 0, 1], [0, 0, -1, LENGTH, 0], [3], [PAGES]).any() and pages.equal(
            before
        )


def test_convolutions_of_odd_shapes(run_kernel):
    torch.manual_seed(0)
    pick = random.Random(0).choice
    shapes = [(4, 1, 1100), (4, 1, 37), (2, 1, 1), (3, 1, 64), (7, 3, 21), (2, MAX_STATE_ROWS, 70)]
    for taps, dilation, channels in shapes:
        rows, fixed = torch.randn(LENGTH, channels), {"weight": torch.randn(taps, channels)}
        fixed |= {"bias": torch.randn(channels)} if pick([False, True]) else {}
        expected = convolve(rows[None].double(), fixed["weight"], fixed.get("bias"), dilation)[0]
        activation, expected = (Activation.SILU, functional.silu(expected)) if taps > 3 else (0, expected)
        constants = {"channels": channels, "taps": taps, "dilation": dilation, "activation": activation}
        floats = (taps - 1) * dilation * channels
        States(run_kernel, CONVOLVE, {"input": rows}, fixed, constants, floats, expected).check()


@pytest.mark.parametrize("is_delta", [False, True])
def test_scans_of_odd_shapes(run_kernel, is_delta):
    torch.manual_seed(0)
    # key heads, the heads of each, those left off at the start, key width, value width, a decay for each row
    for key_heads, group, start, rows, width, by_row in [
        (2, 2, 0, 128, 128, False),
        (3, 2, 1, 7, 70, False),
        (1, 9, 0, 6, 1, True),
        (2, 1, 0, 33, 64, True),
        (1, 1, 0, MAX_STATE_ROWS, 19, False),
    ]:
        heads = key_heads * group
        query, key = functional.normalize(torch.randn(2, LENGTH, key_heads, rows), dim=-1)
        by_head = {
            "value": torch.randn(LENGTH, heads, width),
            "decay": torch.rand(LENGTH, heads, rows if by_row else 1) ** 0.2,
            "beta": torch.rand(LENGTH, heads),
        }
        expected = scan(*(each[None].double() for each in (query, key, *by_head.values())), is_delta=is_delta)
        given = {"query": query, "key": key} | {name: each[:, start:] for name, each in by_head.items()}
        constants = {"key_heads": key_heads, "key_width": rows, "heads": heads - start, "value_width": width}
        constants |= {
            "decay_width": rows if by_row else 1,
            "group": group,
            "group_start": start,
            "is_delta": is_delta,
        }
        floats = (heads - start) * rows * width
        States(run_kernel, SCAN, given, {}, constants, floats, expected[0, :, start:]).check()
