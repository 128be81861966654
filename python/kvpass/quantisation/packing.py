"""Packs quantised matrices, [matrices, rows, depth], as the words that lib/kernels.h describes.

However the columns were cut, copied or ordered, those that share their scales are put side by side, and
padded to groups of one size. No code, scale or zero changes.
"""

from dataclasses import dataclass

import numpy as np
import torch

from kvpass.errors import KVPassError
from kvpass.quantisation.config import CODE_BITS, PANEL
from kvpass.quantisation.scale_groups import ScaleGroups
from kvpass.quantisation.tensor import POWERS_OF_TWO, QuantisedTensor

GROUP_SIZES = range(8, 257, 8)

_SCALE_DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", POWERS_OF_TWO: "e8m0"}
_SCALE_BYTES = {name: dtype.itemsize for dtype, name in _SCALE_DTYPES.items()}
_PADDING = 2**31 - 1
_WORDS_AT_ONCE = 2**14  # these stay in a core's cache


@dataclass(frozen=True)
class WeightLayout:
    codes: str
    group: int
    groups: int
    scale_dtype: str
    has_zeros: bool
    has_order: bool

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    @property
    def row_bytes(self) -> int:
        return self.groups * (_SCALE_BYTES[self.scale_dtype] + self.has_zeros + self.group * self.bits // 8)

    @property
    def shifts(self) -> list[int]:
        """Where a word has each of its codes."""
        return [at % 2 * 16 + at // 2 * self.bits for at in range(32 // self.bits)]


@dataclass(frozen=True, eq=False)
class Arrangement:
    layout: WeightLayout
    order: np.ndarray  # [matrices, groups * group]: the column in each place; padding is beyond them all


def as_matrices(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, *tensor.shape[-2:])


def _column_groups(matrices: QuantisedTensor) -> ScaleGroups | None:
    return matrices.groups if matrices.groups and matrices.groups.axis == 2 else None


def _equal_places(labels: np.ndarray) -> list[np.ndarray]:
    order = labels.argsort(kind="stable")
    return sorted(np.split(order, np.flatnonzero(np.diff(labels[order])) + 1), key=lambda places: places[0])


def _column_classes(matrices: QuantisedTensor) -> list[list[np.ndarray]]:
    """For each matrix, the sets of columns that share a scale in every row."""
    if groups := _column_groups(matrices):
        return [_equal_places(groups.members.numpy())] * len(matrices)
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**31, (matrices.shape[1], 1), dtype=torch.int32, generator=generator)
    return [
        _equal_places((cells * factors).sum(0, dtype=torch.int32).numpy())
        for cells in matrices.plane("cells")
    ]


def arrange(matrices: torch.Tensor) -> Arrangement | None:
    """The smallest layout, with its order of columns. None if they are not quantised, or f32 is smaller."""
    if not isinstance(matrices, QuantisedTensor):
        return None
    scheme, depth, classes = matrices.scheme, matrices.shape[2], _column_classes(matrices)
    sizes = [np.array(list(map(len, each))) for each in classes]
    in_order = all((np.diff(np.concatenate(each)) == 1).all() for each in classes)

    def layout_for(group: int) -> WeightLayout:
        groups = max(int((-(-each // group)).sum()) for each in sizes)
        has_order = not in_order or any((each[:-1] % group).any() for each in sizes)
        return WeightLayout(
            scheme.codes, group, groups, _SCALE_DTYPES[scheme.scale_dtype], scheme.has_zeros, has_order
        )

    layout = min(map(layout_for, GROUP_SIZES), key=lambda each: (each.row_bytes, each.has_order))
    if layout.row_bytes > 4 * depth:
        return None
    order = np.full((len(classes), layout.groups * layout.group), _PADDING)
    for places, own in zip(order, classes, strict=True):
        start = 0
        for columns in own:
            places[start : start + len(columns)] = columns
            start += len(columns) + -len(columns) % layout.group
    return Arrangement(layout, order)


def _code_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Puts the codes of the last axis where `WeightLayout.shifts` says, with arithmetic on whole words."""
    source = codes.contiguous().view(-1).numpy().view(np.uint64 if bits == 4 else np.uint32)
    words = np.empty(len(source), np.uint32)
    for start in range(0, len(source), _WORDS_AT_ONCE):
        block = source[start : start + _WORDS_AT_ONCE]
        if bits == 4:  # to four bytes, of the codes 0 and 2, 1 and 3, 4 and 6, 5 and 7
            block = block & 0x0F0F_0F0F_0F0F_0F0F
            block |= block >> 12
            block = (block & 0xFFFF | block >> 16 & 0xFFFF_0000).astype(np.uint32)
        differing = (block ^ block >> 8) & 0xFF00  # the middle bytes change places
        np.bitwise_xor(block, differing * 0x101, out=words[start : start + _WORDS_AT_ONCE])
    return torch.from_numpy(words.view(np.int32)).view(*codes.shape[:-1], -1)


def split(matrices: QuantisedTensor, arrangement: Arrangement) -> dict[str, torch.Tensor]:
    """The words, [matrices, rows, groups, words], and the scales and any zeros, [matrices, rows, groups]."""
    layout, (count, rows, depth) = arrangement.layout, matrices.shape
    order = torch.from_numpy(arrangement.order).view(count, 1, layout.groups, layout.group)
    is_held = order < depth
    columns = order.where(is_held, order[..., :1].clamp(max=depth - 1))

    def grouped(name: str) -> torch.Tensor:
        plane = matrices.plane(name)
        if layout.has_order or not is_held.all():
            plane = plane.gather(2, columns.flatten(2).expand(-1, rows, -1))
        return plane.reshape(count, rows, layout.groups, layout.group)

    def shared(name: str, plane: torch.Tensor) -> torch.Tensor:
        if not torch.equal(plane.amin(3), plane.amax(3)):
            raise KVPassError(f"the {name} of a quantised weight differ within a group; please report this")
        return plane[..., 0].contiguous()

    def by_group(name: str) -> torch.Tensor:
        if groups := _column_groups(matrices):
            return groups.part(name).gather(2, shared(name, groups.members[columns]).expand(-1, rows, -1))
        return shared(name, grouped(name))

    parts = {name: by_group(name) for name in ("scales", "zeros")[: 1 + layout.has_zeros]}
    codes = grouped("codes") if is_held.all() else grouped("codes") * is_held
    return parts | {"words": _code_words(codes, layout.bits)}


def pack(matrices: QuantisedTensor, arrangement: Arrangement) -> torch.Tensor:
    """The rows must be whole panels."""
    parts, layout, (count, rows, _) = split(matrices, arrangement), arrangement.layout, matrices.shape
    if layout.scale_dtype == "e8m0":  # the exponents of their bf16 planes
        parts["scales"] = (parts["scales"].view(torch.int16) >> 7).to(torch.uint8)
    start = layout.has_order * layout.groups * layout.group
    # numpy asks for huge pages, and small ones would take longer to map than to fill.
    packed = torch.from_numpy(np.empty((count, start + rows * layout.row_bytes // 4), np.int32))
    packed[:, :start] = torch.from_numpy(arrangement.order[:, :start])
    rest = packed[:, start:].view(count, rows // PANEL, layout.groups, -1)
    for part in (parts[name] for name in ("scales", "zeros", "words") if name in parts):
        panels = part.unflatten(1, (-1, PANEL)).movedim(2, -1)  # [matrix, panel, group, ..., column]
        words = panels[0, 0, 0].numel() * part.itemsize // 4
        rest[..., :words].view(part.dtype).view(panels.shape).copy_(panels)
        rest = rest[..., words:]
    return packed
