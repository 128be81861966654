"""`kvpass.pack`: quantised matrices, [matrices, rows, depth], as the words that lib/kernels.h describes.

However the columns were cut, copied or ordered, those that share their scales are put side by side, and
padded to groups of one size. No code, scale or zero changes.
"""

from dataclasses import asdict, dataclass, fields

import numpy as np
import torch
from iree.compiler import ir

from kvpass.errors import KVPassError
from kvpass.ir.builder import Builder, from_attribute
from kvpass.ir.quantised import QuantisedTensor
from kvpass.ir.tensors import DTYPE_BYTES, TensorType, shape_of
from kvpass.planning.quantisation import CODE_BITS

PACK = "kvpass.pack"
PANEL = 32
GROUP_SIZES = range(8, 257, 8)

_SCALE_DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_PADDING = 2**31 - 1


@dataclass(frozen=True)
class Layout:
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
        return self.groups * (DTYPE_BYTES[self.scale_dtype] + self.has_zeros + self.group * self.bits // 8)

    @property
    def shifts(self) -> list[int]:
        """Where a word has each of its codes."""
        return [at % 2 * 16 + at // 2 * self.bits for at in range(32 // self.bits)]


@dataclass(frozen=True, eq=False)
class Arrangement:
    layout: Layout
    order: np.ndarray  # [matrices, groups * group]: the column in each place; padding is beyond them all


def _column_classes(matrices: QuantisedTensor) -> list[list[np.ndarray]]:
    """For each matrix, the sets of columns that share a scale in every row."""
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**31, (matrices.shape[1], 1), dtype=torch.int32, generator=generator)
    found = []
    for cells in matrices.plane("cells"):
        digests = (cells * factors).sum(0, dtype=torch.int32).numpy()
        order = digests.argsort(kind="stable")
        classes = np.split(order, np.flatnonzero(np.diff(digests[order])) + 1)
        found.append(sorted(classes, key=lambda columns: columns[0]))
    return found


def arrange(matrices: torch.Tensor) -> Arrangement | None:
    """The smallest. None if they are not quantised, or share so few scales that f32 is smaller."""
    if not isinstance(matrices, QuantisedTensor):
        return None
    scheme, depth, classes = matrices.scheme, matrices.shape[2], _column_classes(matrices)
    sizes = [np.array(list(map(len, each))) for each in classes]
    in_order = all((np.diff(np.concatenate(each)) == 1).all() for each in classes)

    def layout_for(group: int) -> Layout:
        groups = max(int((-(-each // group)).sum()) for each in sizes)
        has_order = not in_order or any((each[:-1] % group).any() for each in sizes)
        return Layout(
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


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of all axes after the third. Through one axis, as one of length 1 may have any stride."""
    return tensor.contiguous().view(-1).view(torch.int32).view(*tensor.shape[:3], -1)


def split(matrices: QuantisedTensor, arrangement: Arrangement) -> dict[str, torch.Tensor]:
    """The words, [matrices, rows, groups, words], and the scales and any zeros, [matrices, rows, groups]."""
    layout, (count, rows, depth) = arrangement.layout, matrices.shape
    order = torch.from_numpy(arrangement.order).view(count, 1, layout.groups, layout.group)
    is_held = order < depth
    columns = order.where(is_held, order[..., :1].clamp(max=depth - 1)).flatten(2).expand(-1, rows, -1)

    def grouped(name: str) -> torch.Tensor:
        plane = matrices.plane(name)
        plane = plane.gather(2, columns) if layout.has_order or not is_held.all() else plane
        return plane.reshape(count, rows, layout.groups, layout.group)

    parts = {}
    for name in ("scales", "zeros")[: 1 + layout.has_zeros]:
        plane = grouped(name)
        if not torch.equal(plane.amin(3), plane.amax(3)):
            raise KVPassError(f"the {name} of a quantised weight differ within a group; please report this")
        parts[name] = plane[..., 0].contiguous()
    codes = (grouped("codes") * is_held).view(torch.uint8).unflatten(3, (-1, 16 // layout.bits, 2)).mT
    if layout.bits == 4:
        codes = codes[..., 0::2] & 15 | codes[..., 1::2] << 4
    return parts | {"words": _as_words(codes)}


def pack(matrices: QuantisedTensor, arrangement: Arrangement) -> torch.Tensor:
    """The rows must be whole panels."""
    parts, count = split(matrices, arrangement), len(matrices)
    # [matrix, panel, group, ..., column]
    panels = [
        _as_words(parts[name].unflatten(1, (-1, PANEL)).movedim(2, -1))
        for name in ("scales", "zeros", "words")
        if name in parts
    ]
    order = [torch.from_numpy(arrangement.order).int()] if arrangement.layout.has_order else []
    return torch.cat([*order, torch.cat(panels, 3).view(count, -1)], 1)


def build_pack(builder: Builder, matrices: ir.Value, arrangement: Arrangement) -> ir.Value:
    layout, (count, rows, _) = arrangement.layout, shape_of(matrices)
    order = [builder.integers(arrangement.order)] if layout.has_order else []
    words = rows * layout.row_bytes // 4 + layout.has_order * layout.groups * layout.group
    return builder.custom(
        PACK, [TensorType((count, words), "si32")], [matrices, *order], **asdict(layout)
    ).result


def run_pack(op: ir.Operation, matrices: QuantisedTensor, order: torch.Tensor | None = None) -> torch.Tensor:
    layout = Layout(*(from_attribute(op.attributes[field.name]) for field in fields(Layout)))
    in_order = np.tile(np.arange(layout.groups * layout.group), (len(matrices), 1))
    return pack(matrices, Arrangement(layout, in_order if order is None else order.numpy()))
