"""The one form of a quantised weight, whatever file or option it came from.

Each element is `scale * (code - zero)`. The tensor gives those as planes of its own shape, computed when
asked for. An op that only moves elements is applied to every plane alike, so scales and zeros follow their
weights through transformers' loading and through any selection of ours. Any other op sees the plain values.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from kvpass.quantisation.config import ZERO_STEPS
from kvpass.quantisation.scale_groups import ScaleGroups, follow

# "codes" and "zeros" are int8, and a float code is its bits. Equal "cells" mean a shared scale and zero.
Planes = Callable[[str], torch.Tensor]

# As a scale's type. Its planes are in bf16, which holds every value, and which every op takes.
POWERS_OF_TWO = torch.float8_e8m0fnu

_FP4_IN_F16 = 0x8E00 - 2**16  # as an int16
_aten = torch.ops.aten
_KEEPS = {_aten.alias, _aten.clone, _aten.detach, _aten._to_copy}
_VIEWS = {_aten.view, _aten._unsafe_view}
_MOVES = _VIEWS | {
    getattr(_aten, name)
    for name in """
    cat constant_pad_nd expand index_select permute select slice split split_with_sizes squeeze stack t
    transpose unbind unsqueeze
    """.split()  # noqa: SIM905
}


@dataclass(frozen=True)
class Scheme:
    codes: str  # int4, int8, fp8 (E4M3) or fp4 (E2M1)
    scale_dtype: torch.dtype
    has_zeros: bool
    grouping: str = ""  # the same for matrices whose columns fall into the same groups


class QuantisedTensor(torch.Tensor):
    """Its `dtype` is only what its values are converted to when an op needs them."""

    scheme: Scheme
    planes: Planes  # tied weights share this object
    groups: ScaleGroups | None  # if they lie along one axis, and are the same all across the others
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls, shape: Any, dtype: torch.dtype, scheme: Scheme, planes: Planes, groups: ScaleGroups | None
    ) -> "QuantisedTensor":
        made = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype)
        made.scheme, made.planes, made.groups = scheme, planes, groups
        return made

    def __repr__(self) -> str:
        return f"QuantisedTensor({list(self.shape)}, {self.scheme})"

    def plane(self, name: str) -> torch.Tensor:
        return self.groups.spread(name) if self.groups and name != "codes" else self.planes(name)

    def values_in_f32(self) -> torch.Tensor:
        values = _code_values(self.plane("codes"), self.scheme.codes)
        # Broadcasting a scale over its run is several times as fast as spreading it.
        runs = self.groups if self.groups and self.groups.are_equal_runs else None
        target = values.unflatten(runs.axis, (runs.count, -1)) if runs else values

        def part(name: str) -> torch.Tensor:
            return runs.part(name).unsqueeze(runs.axis + 1) if runs else self.plane(name)

        if self.scheme.has_zeros:
            target -= part("zeros") / ZERO_STEPS[self.scheme.codes]
        target *= part("scales").float()
        return values

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        first, keywords = arguments[0], keywords or {}
        if op._schema.is_mutable and isinstance(first, cls):
            raise NotImplementedError(f"{op} would change a quantised weight")
        if op.overloadpacket in _KEEPS and (dtype := keywords.get("dtype") or first.dtype).is_floating_point:
            return cls(first.shape, dtype, first.scheme, first.planes, first.groups)
        sources = tree_leaves(first)
        if op.overloadpacket in _MOVES and _are_alike(sources) and not _pads_with_a_number(op, arguments):
            return _moved(op, arguments, keywords, sources)
        arguments, keywords = tree_map_only(
            cls, lambda each: plain(each).to(each.dtype), (arguments, keywords)
        )
        return op(*arguments, **keywords)


def _code_values(codes: torch.Tensor, kind: str) -> torch.Tensor:
    if kind == "fp4":  # with the same sign, exponent and mantissa, an f16 is 2^14 times smaller
        halves = (codes << 4).short().bitwise_left_shift_(5).bitwise_and_(_FP4_IN_F16)
        return halves.view(torch.float16).float().mul_(2**14)
    return (codes.view(torch.float8_e4m3fn) if kind == "fp8" else codes).float()


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.values_in_f32() if isinstance(tensor, QuantisedTensor) else tensor


def with_planes_kept(tensor: torch.Tensor) -> torch.Tensor:
    """Caches its planes, for taking many slices, each of which would compute them again."""
    if not isinstance(tensor, QuantisedTensor):
        return tensor
    groups = tensor.groups and replace(tensor.groups, part=cache(tensor.groups.part))
    return QuantisedTensor(tensor.shape, tensor.dtype, tensor.scheme, cache(tensor.planes), groups)


def plane_dtype(scale_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if scale_dtype == POWERS_OF_TWO else scale_dtype


def _widest(dtypes: set[torch.dtype]) -> torch.dtype:
    return dtypes.pop() if len(dtypes) == 1 else reduce(torch.promote_types, map(plane_dtype, dtypes))


def _are_alike(sources: list[Any]) -> bool:
    return (
        all(isinstance(each, QuantisedTensor) for each in sources)
        and len({each.scheme.codes for each in sources}) == 1
    )


def _pads_with_a_number(op: Any, arguments: Any) -> bool:
    return op.overloadpacket == _aten.constant_pad_nd and any(arguments[2:])


def _moved(op: Any, arguments: Any, keywords: Any, sources: list[QuantisedTensor]) -> Any:
    function = torch.reshape if op.overloadpacket in _VIEWS else op  # a plane has strides of its own

    def applied(of: Callable[[Any], torch.Tensor], kind: type = QuantisedTensor) -> Any:
        return function(*tree_map_only(kind, of, arguments), **keywords)

    def planes(number: int) -> Planes:
        return lambda name: tree_leaves(applied(lambda each: each.plane(name)))[number]

    schemes = [each.scheme for each in sources]
    groupings = sorted({each.grouping for each in schemes})
    scheme = replace(
        schemes[0],
        scale_dtype=_widest({each.scale_dtype for each in schemes}),
        has_zeros=any(each.has_zeros for each in schemes),
        grouping=groupings[0] if len(groupings) == 1 else _digest("".join(groupings).encode()),
    )
    results, tree = tree_flatten(applied(_shape_only, torch.Tensor))
    given = dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)) | keywords
    made = [
        QuantisedTensor(
            each.shape, each.dtype, scheme, planes(at), follow(op, given, sources, at, each.shape)
        )
        for at, each in enumerate(results)
    ]
    return tree_unflatten(made, tree)


def _shape_only(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _digest(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def quantised_matrix(
    name: str,
    shape: tuple[int, int],
    scheme: Scheme,
    part: Callable[[str], torch.Tensor],
    column_groups: torch.Tensor,
    rows_per_scale: int = 1,
) -> QuantisedTensor:
    """`part` gives "codes", [rows, columns], and "scales" and any "zeros", [rows of scales, groups]."""
    count, first_cell = int(column_groups.max()) + 1, zlib.crc32(name.encode()) >> 2

    def by_group(wanted: str) -> torch.Tensor:
        rows = torch.arange(shape[0], dtype=torch.int32) // rows_per_scale
        if wanted == "cells":
            return (rows * count + first_cell)[:, None] + torch.arange(count, dtype=torch.int32)
        if wanted == "zeros" and not scheme.has_zeros:
            return torch.zeros((), dtype=torch.int8).expand(shape[0], count)
        found = part(wanted)[:, :count]
        return found.to(plane_dtype(found.dtype)).index_select(0, rows)

    scheme = replace(scheme, grouping=_digest(column_groups.int().numpy().tobytes()))
    groups = ScaleGroups(1, count, column_groups.long(), by_group)
    return QuantisedTensor(shape, torch.float32, scheme, part, groups)
