"""A quantised tensor's scales and zeros, one for each group, and how they follow an op that moves elements.

Most such ops leave the grouped axis whole, so the scales need not be expanded to one for each element.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_RESHAPES = {_aten.view, _aten._unsafe_view, _aten.squeeze, _aten.unsqueeze}
_SELECTIONS = {_aten.index_select, _aten.slice, _aten.split, _aten.split_with_sizes}


@dataclass(frozen=True, eq=False)
class ScaleGroups:
    axis: int
    count: int
    members: torch.Tensor  # the group of each place along the axis
    part: Callable[[str], torch.Tensor]  # of the tensor's shape, but with `count` places along the axis

    def spread(self, name: str) -> torch.Tensor:
        """For every element."""
        part = self.part(name).movedim(self.axis, -1)
        return part.gather(-1, self.members.expand(*part.shape[:-1], -1)).movedim(-1, self.axis)

    @property
    def are_equal_runs(self) -> bool:
        size = len(self.members) // self.count
        return size > 0 and torch.equal(self.members, torch.arange(size * self.count) // size)

    def is_like(self, other: "ScaleGroups") -> bool:
        return (self.axis, self.count) == (other.axis, other.count) and torch.equal(
            self.members, other.members
        )


def _reshaped(groups: ScaleGroups, before: Sequence[int], after: Sequence[int]) -> ScaleGroups | None:
    kept = before[groups.axis], prod(before[groups.axis + 1 :])
    for axis in reversed(range(len(after))):
        if (after[axis], prod(after[axis + 1 :])) == kept:
            shape = (*after[:axis], groups.count, *after[axis + 1 :])
            return replace(groups, axis=axis, part=lambda name: groups.part(name).reshape(shape))  # noqa: B023
    return None


def _axis_after(kind: Any, given: dict[str, Any], axis: int, rank: int) -> int | None:
    """None unless the op leaves the axis whole."""
    dim: int = given.get("dim", 0) % (rank + (kind == _aten.stack))
    if kind == _aten.permute:
        return [each % rank for each in given["dims"]].index(axis)
    if kind in (_aten.t, _aten.transpose):
        first, second = given.get("dim0", 0) % rank, given.get("dim1", -1) % rank
        return {first: second, second: first}.get(axis, axis)
    if kind == _aten.constant_pad_nd:
        return None if any(given["pad"][2 * (rank - 1 - axis) :][:2]) else axis
    if kind == _aten.stack:
        return axis + (dim <= axis)
    if kind in (_aten.select, _aten.unbind) and dim != axis:
        return axis - (dim < axis)
    return axis if kind in (_aten.cat, *_SELECTIONS) and dim != axis else None


def follow(
    op: Any, given: dict[str, Any], sources: Sequence[Any], number: int, shape: Sequence[int]
) -> ScaleGroups | None:
    """The groups of the op's result of that number and shape. `given` has its arguments by name."""
    groups, kind, rank = sources[0].groups, op.overloadpacket, sources[0].dim()
    if not all(each.groups and each.groups.is_like(groups) for each in sources):
        return None
    if kind in _RESHAPES:
        return _reshaped(groups, sources[0].shape, shape)
    (_, first), *rest = given.items()
    others = dict(rest)
    if kind in _SELECTIONS and given.get("dim", 0) % rank == groups.axis:
        return replace(groups, members=tree_leaves(op(groups.members, **others | {"dim": 0}))[number])
    if (axis := _axis_after(kind, given, groups.axis, rank)) is None:
        return None

    def part(name: str) -> Any:
        parts = [each.groups.part(name) for each in sources]
        return tree_leaves(op(parts[0] if isinstance(first, torch.Tensor) else parts, **others))[number]

    return replace(groups, axis=axis, part=part)
