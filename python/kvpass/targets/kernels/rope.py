"""Recognises RoPE by what each column is made of, however the model writes it. Nothing here changes the IR.

A rotated column is `own * cos -+ partner * sin`. Moves, `cat` and `neg` are followed on arrays of numbers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from iree.compiler import ir

from kvpass.ir.experts import is_projected
from kvpass.ir.graph import items_of, literal, name_of, produced_by
from kvpass.ir.index_maps import is_row_per_token, numbered, origin
from kvpass.ir.tensors import DYNAMIC, shape_of, type_of
from kvpass.targets.kernels.matchers import Heads

# An element is coded as sign * (its value's number * _VALUE_STEP + its index in that value).
_VALUE_STEP = 2**32


class Table(NamedTuple):
    source: ir.Value
    columns: tuple[int, ...]
    is_negated: bool = False


class Rope(NamedTuple):
    """RoPE's parameters. A kernel applies it only if queries and keys have the same."""

    start: int  # the first rotated column
    interleaved: bool  # a column's partner is its neighbour, and not half the rotated columns away
    cos: Table
    sin: Table


@dataclass(frozen=True)
class Rotation:
    parts: list[Heads]  # the heads before it, as runs of columns
    rope: Rope


class _ElementTracker:
    def __init__(self) -> None:
        self.values: list[ir.Value] = []

    def leaf(self, value: ir.Value) -> np.ndarray:
        source, elements = origin(value)
        if source not in self.values:
            self.values.append(source)
        return elements + (self.values.index(source) + 1) * _VALUE_STEP

    def signed(self, value: ir.Value) -> np.ndarray:
        """Tracks elements through negations, and through a `cat` that only rearranges one value."""
        source, elements = origin(value)
        if negation := produced_by(source, "aten.neg"):
            return -self.signed(negation.operands[0]).ravel()[elements]
        if pieces := _pieces(source):
            joined = np.concatenate([self.signed(each) for each in pieces[0]], pieces[1])
            if len(np.unique(abs(joined) // _VALUE_STEP)) == 1:
                return joined.ravel()[elements]
        return self.leaf(value)

    def product(self, value: ir.Value) -> np.ndarray | None:
        """For heads * table: the signed elements of the heads, stacked on those of the table."""
        op = produced_by(value, "aten.mul.Tensor")
        for heads, table in () if op is None else (op.operands, list(op.operands)[::-1]):
            if type_of(heads) == type_of(value) and _is_table(table):
                return np.stack(np.broadcast_arrays(self.signed(heads), self.leaf(table)))
        return None

    def terms(self, value: ir.Value) -> np.ndarray:
        """[two terms][element, table][...]. What is not a sum of products has only its first element."""
        source, elements = origin(value)
        if pieces := _pieces(source):
            axis = pieces[1] % type_of(source).rank + 2
            joined = np.concatenate([self.terms(each) for each in pieces[0]], axis)
            if joined[1].any():
                return joined.reshape(2, 2, -1)[:, :, elements]
        total = produced_by(source, "aten.add.Tensor", "aten.sub.Tensor")
        if total and literal(total.operands[2]) == 1 and total.operands[0].type == total.operands[1].type:
            first, second = map(self.product, total.operands[:2])
            if first is not None and second is not None:
                second[0] *= -1 if name_of(total) == "aten.sub.Tensor" else 1
                return np.stack([first, second]).reshape(2, 2, -1)[:, :, elements]
        plain = np.zeros((2, 2, *elements.shape), np.int64)
        plain[0, 0] = self.leaf(value)
        return plain

    def heads(self, numbers: np.ndarray) -> Heads | None:
        """Decodes the elements. None unless all come from one value."""
        first, *others = np.unique(numbers // _VALUE_STEP)
        return None if others else Heads(self.values[first - 1], numbers % _VALUE_STEP)

    def table(self, numbers: np.ndarray, is_negated: bool = False) -> Table | None:
        row = self.heads(numbers[:1]) if (numbers == numbers[0]).all() else None
        return Table(row.source, tuple(row.elements[0].tolist()), is_negated) if row else None


def _pieces(value: ir.Value) -> tuple[list[ir.Value], int] | None:
    cat = produced_by(value, "aten.cat")
    if (
        cat is None
        or not isinstance(axis := literal(cat.operands[1]), int)
        or shape_of(value)[axis] == DYNAMIC
    ):
        return None
    pieces = items_of(cat.operands[0])
    return (pieces, axis) if all(type_of(each).dtype == "f32" for each in pieces) else None


def _is_table(value: ir.Value) -> bool:
    return type_of(value).dtype == "f32" and is_row_per_token(value) and not is_projected(value)


def _paired(
    tracker: _ElementTracker, terms: np.ndarray, interleaved: bool
) -> tuple[np.ndarray, Table, Table] | None:
    """Each rotated column's own element, and the tables. `terms` is [2][element, table][head][column]."""
    count = terms.shape[-1]
    columns = np.arange(count)
    partners = columns ^ 1 if interleaved else (columns + count // 2) % count
    elements, tables = terms[:, 0], terms[:, 1]
    # One column of a pair subtracts its partner's element.
    subtracted = -elements.min(0)
    own = np.where(subtracted > 0, elements.max(0), subtracted[:, partners])
    is_first = elements[0] == own
    other = np.where(is_first, elements[1], elements[0])
    if (
        (own <= 0).any()
        or not (is_first | (elements[1] == own)).all()
        or (abs(other) != own[:, partners]).any()
    ):
        return None
    is_reversed = (other < 0) != (columns < partners)
    cos = tracker.table(np.where(is_first, tables[0], tables[1]))
    sin = tracker.table(np.where(is_first, tables[1], tables[0]), bool(is_reversed.all()))
    return (own, cos, sin) if cos and sin and is_reversed.all() == is_reversed.any() else None


def match_rope(heads: Heads) -> Rotation | None:
    """RoPE on one run of each head's columns."""
    if len(type_of(heads.source).dynamic_axes) != 1:
        return None
    tracker = _ElementTracker()
    terms = tracker.terms(heads.source).reshape(2, 2, numbered(heads.source).size)[:, :, heads.elements]
    rotated = np.flatnonzero(terms[1, 0].any(0))
    if len(rotated) == 0 or len(rotated) % 2:
        return None
    run = slice(start := int(rotated[0]), start + len(rotated))
    for interleaved in (False, True) if terms[1, 0, :, run].all() else ():
        if found := _paired(tracker, terms[..., run], interleaved):
            before = terms[0, 0].copy()
            before[:, run], cos, sin = found
            changes = np.flatnonzero(np.diff(before[0] // _VALUE_STEP)) + 1
            parts = [tracker.heads(each) for each in np.split(before, changes, 1)]
            return (
                Rotation([*filter(None, parts)], Rope(start, interleaved, cos, sin)) if all(parts) else None
            )
    return None
