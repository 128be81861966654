"""A sequence's keys, values and state as plain arrays, whatever their devices and layouts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from kvpass.artifact.manifest import Manifest
from kvpass.artifact.manifest_parts import CacheTensor, StateTensor
from kvpass.cache_spec import numbers_in
from kvpass.cache_types import STORAGE
from kvpass.runtime.cache.slots import Slot
from kvpass.runtime.device.engine import Engine

# "keys" and, unless the layer is latent, "values": [the model's own KV heads, tokens, width]
LayerRows = dict[str, np.ndarray]

_PANEL = 32


def _paired_views(
    tensor: CacheTensor, flat: np.ndarray, plain: LayerRows
) -> Iterator[tuple[np.ndarray, ...]]:
    """Pairs of views with the same elements: of the module's layout, and of [heads, capacity, width]."""
    heads, capacity = len(tensor.kv_heads), tensor.capacity
    if tensor.layout == "rows":
        (array,) = plain.values()
        yield flat.reshape(capacity, heads, -1).swapaxes(0, 1), array
        return
    width, whole = tensor.widths["keys"], capacity - capacity % _PANEL
    blocks, last_block, values = np.split(flat.reshape(heads, -1), [whole * width, capacity * width], axis=1)
    yield (
        blocks.reshape(heads, whole // _PANEL, width, _PANEL).swapaxes(2, 3),
        plain["keys"][:, :whole].reshape(heads, whole // _PANEL, _PANEL, width),
    )
    yield last_block.reshape(heads, width, capacity - whole).swapaxes(1, 2), plain["keys"][:, whole:]
    for column in range(0, tensor.widths.get("values", 0), _PANEL):
        panel = values[:, column * capacity : (column + _PANEL) * capacity]
        yield panel.reshape(heads, capacity, -1), plain["values"][..., column : column + _PANEL]


def _runs(tensor: CacheTensor, indices: range) -> Iterator[tuple[int, slice, slice]]:
    """For each page of the sequence in turn: its place, its rows, and which of `indices` they are for."""
    parts = tensor.token_parts
    own = indices[(tensor.token_part - indices.start) % parts :: parts]
    while own:
        at, row = divmod(own[0] // parts, tensor.capacity)
        run, own = own[: tensor.capacity - row], own[tensor.capacity - row :]
        yield (
            at,
            slice(row, row + len(run)),
            slice(run[0] - indices.start, run[-1] - indices.start + 1, parts),
        )


def _by_page(slot: Slot, tensor: CacheTensor, indices: range) -> dict[int, list[tuple[slice, slice]]]:
    """The runs of each page that is held. A format 1 ring has one for each time that it wraps."""
    pages: dict[int, list[tuple[slice, slice]]] = {}
    for at, rows, tokens in _runs(tensor, indices):
        if (page := slot.page_number(tensor.pool, at)) is not None:
            pages.setdefault(page, []).append((rows, tokens))
    return pages


def _unpacked_page(tensor: CacheTensor) -> LayerRows:
    rows = (len(tensor.kv_heads), tensor.capacity)
    return {part: np.zeros((*rows, width), STORAGE[tensor.dtype]) for part, width in tensor.widths.items()}


def _held_index(tensor: StateTensor) -> tuple[slice | list[int], ...]:
    return (*[slice(None)] * tensor.axis, numbers_in(tensor.held))


class CacheStore:
    def __init__(self, engine: Engine, manifest: Manifest) -> None:
        self._engine, self._pools = engine, manifest.pools
        self._states = dict(enumerate(manifest.states, len(manifest.caches)))
        self.layers = range(manifest.caches[-1].layer + 1)
        self._tensors: list[dict[int, CacheTensor]] = [{} for _ in self.layers]
        for number, tensor in enumerate(manifest.caches):
            self._tensors[tensor.layer][number] = tensor

    def first_seen(self, layer: int, index: int) -> int:
        tensor = next(iter(self._tensors[layer].values()))
        return replace(self._pools[tensor.pool], window=tensor.window).first_seen(index)

    def dtype(self, layer: int) -> str:
        return next(iter(self._tensors[layer].values())).dtype

    def shapes(self, layer: int, tokens: int) -> dict[str, tuple[int, int, int]]:
        tensors = self._tensors[layer].values()
        heads = max(tensor.kv_heads[-1] for tensor in tensors) + 1
        return {part: (heads, tokens, width) for each in tensors for part, width in each.widths.items()}

    def read(self, slot: Slot, layer: int, indices: range) -> LayerRows:
        shapes = self.shapes(layer, len(indices))
        found = {part: np.zeros(shape, STORAGE[self.dtype(layer)]) for part, shape in shapes.items()}
        for number, tensor in self._tensors[layer].items():
            plain = _unpacked_page(tensor)
            for page, runs in _by_page(slot, tensor, indices).items():
                for packed, unpacked in _paired_views(tensor, self._engine.read_page(number, page), plain):
                    unpacked[...] = packed
                for (rows, tokens), (part, array) in product(runs, plain.items()):
                    found[part][tensor.kv_heads, tokens] = array[:, rows]
        return found

    def write(self, slot: Slot, layer: int, end: int, given: LayerRows) -> None:
        """`given` has the last tokens before `end`. All other rows of the slot's pages become 0."""
        indices = range(end - given["keys"].shape[1], end)
        for number, tensor in self._tensors[layer].items():
            runs = _by_page(slot, tensor, indices)
            for page in _by_page(slot, tensor, range(end)):
                flat, plain = np.empty(tensor.elements, STORAGE[tensor.dtype]), _unpacked_page(tensor)
                for (rows, tokens), (part, array) in product(runs.get(page, []), plain.items()):
                    array[:, rows] = given[part][tensor.kv_heads, tokens]
                for packed, unpacked in _paired_views(tensor, flat, plain):
                    packed[...] = unpacked
                self._engine.write_page(number, page, flat)

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        """Of each recurrent op, with all its heads or channels."""
        shapes: dict[int, tuple[int, ...]] = {}
        for tensor in sorted(self._states.values(), key=lambda each: (each.layer, each.held[-1][1])):
            shapes[tensor.layer] = (
                *tensor.shape[: tensor.axis],
                tensor.held[-1][1],
                *tensor.shape[tensor.axis + 1 :],
            )
        return list(shapes.values())

    def read_state(self, page: int) -> list[np.ndarray]:
        arrays = [np.zeros(shape, np.float32) for shape in self.state_shapes]
        for number, tensor in self._states.items():
            arrays[tensor.layer][_held_index(tensor)] = self._engine.read_page(number, page).reshape(
                tensor.shape
            )
        return arrays

    def write_state(self, page: int, arrays: list[np.ndarray]) -> None:
        for number, tensor in self._states.items():
            self._engine.write_page(number, page, arrays[tensor.layer][_held_index(tensor)].ravel())
