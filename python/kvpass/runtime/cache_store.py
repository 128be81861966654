"""A sequence's keys and values as plain arrays, whatever devices and layouts the module keeps them in."""

from collections.abc import Iterator

import numpy as np

from kvpass.artifact.manifest import CacheTensor, Manifest
from kvpass.cache_types import STORAGE
from kvpass.runtime.engine import Engine

# "keys" and, unless the layer is latent, "values": [the model's own KV heads, tokens, width]
States = dict[str, np.ndarray]

_PANEL = 32


def _counterparts(tensor: CacheTensor, flat: np.ndarray, plain: States) -> Iterator[tuple[np.ndarray, ...]]:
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


def _runs(tensor: CacheTensor, indices: range) -> Iterator[tuple[slice, slice]]:
    """The tensor's rows, and which of `indices` they are for, one lap of a ring after another."""
    parts = tensor.token_parts
    own = indices[(tensor.token_part - indices.start) % parts :: parts]
    while own:
        row = own[0] // parts % tensor.capacity
        lap, own = own[: tensor.capacity - row], own[tensor.capacity - row :]
        yield slice(row, row + len(lap)), slice(lap[0] - indices.start, lap[-1] - indices.start + 1, parts)


class CacheStore:
    def __init__(self, engine: Engine, manifest: Manifest) -> None:
        self._engine, self._all = engine, manifest.caches
        self.layers = range(manifest.caches[-1].layer + 1)
        self._tensors: list[dict[int, CacheTensor]] = [{} for _ in self.layers]
        for number, tensor in enumerate(manifest.caches):
            self._tensors[tensor.layer][number] = tensor

    def ring_window(self, layer: int) -> int:
        return next(iter(self._tensors[layer].values())).ring_window

    def dtype(self, layer: int) -> str:
        return next(iter(self._tensors[layer].values())).dtype

    def shapes(self, layer: int, tokens: int) -> dict[str, tuple[int, int, int]]:
        tensors = self._tensors[layer].values()
        heads = max(tensor.kv_heads[-1] for tensor in tensors) + 1
        return {part: (heads, tokens, width) for each in tensors for part, width in each.widths.items()}

    def read(self, slot: int, layer: int, indices: range) -> States:
        """For an index that a ring has written over, this gives what took its row."""
        shapes = self.shapes(layer, len(indices))
        states = {part: np.empty(shape, STORAGE[self.dtype(layer)]) for part, shape in shapes.items()}
        for number, tensor in self._tensors[layer].items():
            flat, plain = self._read_whole(number, slot), self._plain(tensor)
            for packed, unpacked in _counterparts(tensor, flat, plain):
                unpacked[...] = packed
            for rows, tokens in _runs(tensor, indices):
                for part, array in plain.items():
                    states[part][tensor.kv_heads, tokens] = array[:, rows]
        return states

    def write(self, slot: int, layer: int, start: int, states: States) -> None:
        """The layer then holds only `states`, from index `start` on; a ring, the last lap of them."""
        indices = range(start, start + states["keys"].shape[1])
        for number, tensor in self._tensors[layer].items():
            flat, plain = np.empty(tensor.elements, STORAGE[tensor.dtype]), self._plain(tensor)
            for rows, tokens in _runs(tensor, indices):
                for part, array in plain.items():
                    array[:, rows] = states[part][tensor.kv_heads, tokens]
            for packed, unpacked in _counterparts(tensor, flat, plain):
                packed[...] = unpacked
            self._engine.write_cache(number, slot, tensor.device, flat)

    def snapshot(self, slot: int) -> list[np.ndarray]:
        return [self._read_whole(number, slot) for number in range(len(self._all))]

    def put_back(self, slot: int, snapshot: list[np.ndarray]) -> None:
        for number, (tensor, flat) in enumerate(zip(self._all, snapshot, strict=True)):
            self._engine.write_cache(number, slot, tensor.device, flat)

    def _read_whole(self, number: int, slot: int) -> np.ndarray:
        tensor = self._all[number]
        return self._engine.read_cache(number, slot, tensor.device, tensor.elements, STORAGE[tensor.dtype])

    def _plain(self, tensor: CacheTensor) -> States:
        rows = (len(tensor.kv_heads), tensor.capacity)
        return {
            part: np.zeros((*rows, width), STORAGE[tensor.dtype]) for part, width in tensor.widths.items()
        }
