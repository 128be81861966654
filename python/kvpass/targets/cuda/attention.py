"""Which caches the CUDA kernels take, and in what blocks. No size here has been tuned on a GPU."""

from kvpass.cache_spec import ceil_div
from kvpass.targets.cuda.launch import (
    FOR_EACH_TOKEN,
    MAX_SHARED_BYTES,
    MULTIPROCESSORS,
    ONE,
    WARP,
    Constants,
    Extent,
    Launch,
    Launches,
)
from kvpass.targets.kernels.abi import (
    BLOCK_HEADS,
    CUDA_HEAD_WIDTH,
    FEW_TOKENS,
    PANEL,
    PART_SLOTS,
    Element,
    partials_floats,
)


def takes_cache(constants: Constants) -> bool:
    widths = constants["key_width"], constants["value_width"]
    fits = all(width % 8 == 0 and width <= CUDA_HEAD_WIDTH for width in widths)
    return fits and not constants["latent"] and constants["cache_type"] != Element.INT8


def write_cache(constants: Constants) -> Launch:
    return Launch("write_cache", 2, (FOR_EACH_TOKEN, Extent(int(constants["kv_heads"])), ONE), 0, constants)


class Attention:
    def __init__(self, constants: Constants) -> None:
        self._key_width, self._value_width = int(constants["key_width"]), int(constants["value_width"])
        self._cache_type = Element(int(constants["cache_type"]))
        head_blocks = ceil_div(int(constants["most_queries"]), BLOCK_HEADS)
        self._block_heads = ceil_div(int(constants["most_queries"]), head_blocks)
        self._across_heads = int(constants["kv_heads"]) * head_blocks
        self._constants = {
            "chunked": 0,
            **constants,
            "block_heads": self._block_heads,
            "head_blocks": head_blocks,
        }

    def launches(self, partials_bytes: int) -> Launches:
        """A layer that shares another's cache may have other heads than the partials were made for."""
        floats = partials_floats(int(self._constants["query_heads"]), self._value_width)
        split = self.split() if partials_bytes == 4 * floats else self.split(blocks=1)
        if self._cache_type == Element.F32 or self._key_width % 16:
            return [(None, split)]
        tile = next(each for each in map(self.tile, (4, 2)) if each.shared_bytes <= MAX_SHARED_BYTES)
        return [(FEW_TOKENS, split), (None, tile)]

    def split(self, warps: int = 4, blocks: int = 2 * MULTIPROCESSORS) -> Launch:
        """A call has about that many `blocks`, if its tokens have enough keys."""
        parts = Extent(shared=min(ceil_div(blocks, self._across_heads), PART_SLOTS))
        floats = BLOCK_HEADS * (self._key_width + warps * PANEL)
        floats += warps * self._block_heads * (self._value_width + 2)
        constants = self._constants | {"row_lanes": 1 << (self._value_width // 8 - 1).bit_length()}
        grid = FOR_EACH_TOKEN, Extent(self._across_heads), parts
        return Launch("attend_split", warps, grid, 16 + 4 * floats, constants)

    def tile(self, warps: int) -> Launch:
        lines = self._key_width + ceil_div(self._value_width, PANEL) * PANEL
        shared = 2 * lines * 2 * PANEL + 2 * self._key_width * warps * WARP
        function = f"attend_tile_{self._cache_type.name.lower()}"
        return Launch(
            function, warps, (FOR_EACH_TOKEN, Extent(self._across_heads), ONE), shared, self._constants
        )
