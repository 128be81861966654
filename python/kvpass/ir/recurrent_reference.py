"""What the ops of ir/recurrent.py compute for one whole sequence, in PyTorch."""

from __future__ import annotations

from typing import Any

from kvpass.ir.lazy_torch import torch


def convolve(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dilation: int
) -> torch.Tensor:
    past = torch.nn.functional.pad(rows, (0, 0, (len(weight) - 1) * dilation, 0))
    taps = (past[:, at * dilation : at * dilation + rows.shape[1]] * tap for at, tap in enumerate(weight))
    return sum(taps, torch.zeros(()) if bias is None else bias)


def scan(query: Any, key: Any, value: Any, decay: Any, beta: Any, *, is_delta: bool) -> torch.Tensor:
    query, key = (each.repeat_interleave(value.shape[2] // key.shape[2], 2) for each in (query, key))
    state, results = value.new_zeros(*key.shape[2:], value.shape[3]), []
    for q, k, v, a, b in zip(query[0], key[0], value[0], decay[0], beta[0], strict=True):
        state *= a[..., None]
        added = v[:, None] - k[:, None] @ state if is_delta else v[:, None]
        state.baddbmm_(k[..., None], added * b[:, None, None])
        results.append((q[:, None] @ state)[:, 0])
    return torch.stack(results)[None]
