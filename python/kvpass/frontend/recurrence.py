"""Has transformers' recurrent layers call one op for each convolution or scan.

transformers marks the functions that a GPU library may replace, with that library's names for them. While a
model is traced, they are replaced by ours. Each is then compared with the function that it replaced.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.functional import silu, softplus
from torch.utils._pytree import tree_leaves
from transformers.activations import ACT2FN

from kvpass.errors import KVPassError
from kvpass.frontend.hf_model import refusing
from kvpass.ir.recurrent_reference import convolve, scan

_SCAN = "(Tensor query, Tensor key, Tensor value, Tensor decay, Tensor beta) -> Tensor"
_SAMPLE_TOKENS = 5
_LOGARITHMS = ("g", "A")  # of a decay, so negative


def _define(name: str, schema: str, compute: Callable[..., Any], shaped_like: int) -> None:
    """Imported as an op of ir/recurrent.py."""
    torch.library.define(f"kvpass::{name}", schema)
    torch.library.impl(f"kvpass::{name}", "cpu", compute)
    torch.library.register_fake(
        f"kvpass::{name}", lambda *given: given[0].new_empty(given[shaped_like].shape)
    )


_define("causal_conv", "(Tensor input, Tensor weight, Tensor? bias, int dilation) -> Tensor", convolve, 0)
_define("delta_rule", _SCAN, partial(scan, is_delta=True), 2)
_define("state_space_scan", _SCAN, partial(scan, is_delta=False), 2)


def _convolution(
    hidden_states: Any,
    weight: Any,
    bias: Any = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Any:
    if weight.shape[1] > 1:
        rows = torch.ops.kvpass.causal_conv(hidden_states.transpose(1, 2), weight.T, bias, dilation)
    else:
        rows = hidden_states.transpose(1, 2) * weight[:, 0] + (0 if bias is None else bias)
    return (rows if activation is None else ACT2FN[activation](rows)).transpose(1, 2)


def _delta_rule(
    query: Any, key: Any, value: Any, g: Any, beta: Any, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> Any:
    if use_qk_l2norm_in_kernel:
        query, key = (each * torch.rsqrt(each.pow(2).sum(-1, keepdim=True) + 1e-6) for each in (query, key))
    decay = g.exp() if g.dim() == 4 else g.exp()[..., None]
    return torch.ops.kvpass.delta_rule(query * query.shape[-1] ** -0.5, key, value, decay, beta), None


def _mamba_2(
    hidden_states: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Any:
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    heads = torch.ops.kvpass.state_space_scan(C, B, hidden_states, (dt * A).exp()[..., None], dt)
    return heads if D is None else heads + hidden_states * D[:, None]


def _mamba_1(
    hidden_states: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Any:
    """Each channel is a head, one column wide."""
    rows, dt, key, query = (each.transpose(1, 2) for each in (hidden_states, dt, B, C))
    dt = dt if delta_bias is None else dt + delta_bias
    dt = softplus(dt) if delta_softplus else dt
    operands = query[:, :, None], key[:, :, None], rows[..., None], (dt[..., None] * A).exp(), dt
    result = torch.ops.kvpass.state_space_scan(*operands).flatten(2)
    result = result if D is None else result + rows * D
    return (result if z is None else result * silu(z.transpose(1, 2))).transpose(1, 2)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "chunk_gated_delta_rule": _delta_rule,
    "chunk_kda": _delta_rule,
    "mamba_chunk_scan_combined": _mamba_2,
    "selective_scan_fn": _mamba_1,
}


def _library_name(function: Any) -> str | None:
    """The name that the function's `use_kernel_func_from_hub_with_fallback` decorator was given."""
    function = getattr(type(function), "forward", function)  # a module, if the `kernels` package is installed
    if not inspect.isfunction(function) or not function.__closure__:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    if "func_name" in cells:
        return str(cells["func_name"].cell_contents)
    return _library_name(cells["func"].cell_contents) if "func" in cells else None


class _PatchedFunction:
    """One of the model's functions, and the distinct calls that were traced in its place."""

    def __init__(self, name: str, function: Any) -> None:
        self._name, self._function = name, function
        self._signature = inspect.signature(inspect.unwrap(getattr(function, "forward", function)))
        self._calls: dict[str, dict[str, Any]] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(self._signature.parameters, arguments, strict=False)) | keywords
        given = {name: each for name, each in given.items() if name in self._signature.parameters}
        described = {name: _shape_of(each) if torch.is_tensor(each) else each for name, each in given.items()}
        self._calls[repr(described)] = described
        return _REPLACEMENTS[self._name](**given)

    def check(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for described in self._calls.values():
            given = {
                name: torch.rand(each, generator=generator) * (-1 if name in _LOGARITHMS else 1)
                if isinstance(each, torch.Size)
                else each
                for name, each in described.items()
            }
            with refusing(f"cannot run the model's {self._name}"):
                own, ours = (
                    tree_leaves(each(**given))[0] for each in (self._function, _REPLACEMENTS[self._name])
                )
            if own.shape != ours.shape or not (own - ours).abs().max() <= 1e-4 * own.abs().max():
                raise KVPassError(f"the model's {self._name} computes something that kvpass lacks")


def _shape_of(tensor: Any) -> torch.Size:
    return torch.Size(_SAMPLE_TOKENS if isinstance(size, torch.SymInt) else size for size in tensor.shape)


@contextmanager
def traceable_recurrence(model: Any) -> Iterator[None]:
    patched = []
    with ExitStack() as stack:
        for source in {sys.modules.get(type(each).__module__) for each in model.modules()} - {None}:
            for attribute, function in list(vars(source).items()):
                if (name := _library_name(function)) in _REPLACEMENTS:
                    patched.append(
                        stack.enter_context(patch.object(source, attribute, _PatchedFunction(name, function)))
                    )
        yield
    for each in patched:
        each.check()
