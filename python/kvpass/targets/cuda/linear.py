"""Which projections the CUDA kernels take, and in what blocks. No size here has been tuned on a GPU."""

from dataclasses import asdict, dataclass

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
from kvpass.targets.kernels.abi import BATCH_ROWS, PACK_INPUTS, PANEL, PREFILL_ROWS, SLAB, Dot, Element

# The suffix of the kernels' names, and the bits of a weight.
_FORMATS = {
    Element.BF16: ("bf16", 16),
    Element.F16: ("f16", 16),
    Element.INT8: ("8bit", 8),
    Element.FP8: ("8bit", 8),
    Element.INT4: ("4bit", 4),
    Element.FP4: ("4bit", 4),
}
_ROWS_BYTES = 4 * (2 * PREFILL_ROWS + WARP)  # struct Rows
_SUMS_BYTES = 4 * (PANEL + 4)  # of a row of a panel
_TERM_BYTES = 2 * SLAB
_RESIDENT_WARPS = 16  # of a multiprocessor, at 128 registers a thread


@dataclass(frozen=True)
class Tiling:
    """As lib/cuda/project_tile.cu has it."""

    warps: int
    warps_across: int
    warp_panels: int
    warp_eights: int

    @property
    def panels(self) -> int:
        return self.warps_across * self.warp_panels

    @property
    def rows(self) -> int:
        return self.warps // self.warps_across * self.warp_eights * 8


SMALL_TILES, EXPERT_TILES = Tiling(4, 2, 1, 4), Tiling(4, 4, 1, 8)
# A warp with more rows unpacks each weight less often, and one with more panels reads each input less often.
LARGE_TILES, LARGE_QUANTISED_TILES = Tiling(8, 2, 2, 4), Tiling(8, 4, 1, 8)


def takes_weights(constants: Constants) -> bool:
    return (
        constants["weight_type"] in _FORMATS and constants["group"] % SLAB == 0 and not constants["has_order"]
    )


class Projection:
    def __init__(self, constants: Constants, terms: int | None = None) -> None:
        self._call_constants = constants = {**PACK_INPUTS.defaults, **constants}
        self._format, self._bits = _FORMATS[Element(int(constants["weight_type"]))]
        self._matrices, self._choices = int(constants["matrices"]), int(constants["choices"])
        self._slabs = int(constants["group"] * constants["groups"]) // SLAB
        self._panels = ceil_div(int(constants["width"]), PANEL // 2 if constants["gated"] else PANEL)
        self._terms = terms or (1 if constants["dot"] == Dot.BF16 else 3 if self._format == "bf16" else 2)

    @property
    def packed_input_bytes(self) -> int:
        """For each token."""
        return int(self._call_constants["input_rows"]) * (self._slabs * self._terms + 1) * _TERM_BYTES

    def launches(self) -> Launches:
        """Chosen by the rows for each matrix. Large tiles are used once they fill most of a card."""
        alone, batch = max(self._tokens_for(1) // 2, 1), self._tokens_for(2 * BATCH_ROWS)
        few: Launches = [(alone, self.row()), (batch, self.batch())]
        if self._matrices > 1:
            return [*few, (None, self.tile(EXPERT_TILES))]
        large = LARGE_TILES if self._bits == 16 else LARGE_QUANTISED_TILES
        tiles_to_fill = ceil_div(MULTIPROCESSORS * 2 // 3, ceil_div(self._panels, large.panels))
        small = (tiles_to_fill - 1) * large.rows + (tiles_to_fill == 1) * SMALL_TILES.rows
        return [*few, (small, self.tile(SMALL_TILES)), (None, self.tile(large))]

    def pack_inputs(self) -> Launch:
        warps = min(ceil_div(self._slabs * SLAB, 8 * WARP), 16)
        function = "pack_inputs_bf16" if self._format == "bf16" else "pack_inputs_f16"
        grid = Extent(times=int(self._call_constants["input_rows"])), ONE, ONE
        return Launch(function, warps, grid, 4 * warps, self._constants)

    def row(self, warps: int | None = None, panel_parts: int | None = None) -> Launch:
        panel_parts = panel_parts or self._parts_to_fill()
        warps = warps or self._warps_for_depth(panel_parts)
        grid = Extent(self._panels * panel_parts), Extent(times=self._choices), ONE
        constants = {**self._constants, "panel_parts": panel_parts}
        return Launch(f"project_row_{self._format}", warps, grid, 4 * warps * (PANEL + 1), constants)

    def batch(self, warps: int | None = None) -> Launch:
        warps = warps or self._warps_for_depth()
        grid = self._across_rows(BATCH_ROWS), Extent(self._panels), Extent(self._matrices)
        shared = _ROWS_BYTES + warps * BATCH_ROWS * _SUMS_BYTES
        return Launch(f"project_batch_{self._format}", warps, grid, shared, self._constants)

    def tile(self, tiling: Tiling) -> Launch:
        stage = tiling.panels * SLAB * PANEL * self._bits // 8 + tiling.rows * self._terms * _TERM_BYTES
        stages = 4 if _ROWS_BYTES + 4 * stage <= MAX_SHARED_BYTES else 3
        shared = _ROWS_BYTES + max(stages * stage, tiling.panels * tiling.rows * _SUMS_BYTES)
        across_panels = Extent(ceil_div(self._panels, tiling.panels))
        grid = self._across_rows(tiling.rows), across_panels, Extent(self._matrices)
        constants = {**self._constants, **asdict(tiling), "stages": stages}
        return Launch(f"project_tile_{self._format}", tiling.warps, grid, shared, constants)

    @property
    def _constants(self) -> Constants:
        """With the derived sizes: a division becomes a shift only if its divisor is a constant."""
        sizes = {
            "slabs": self._slabs,
            "group_slabs": self._call_constants["group"] // SLAB,
            "panels": self._panels,
        }
        return {**self._call_constants, **sizes, "terms": self._terms}

    def _tokens_for(self, rows: int) -> int:
        """The token count at which a matrix gets that many rows, on average."""
        return max(rows * self._matrices // self._choices, rows)

    def _across_rows(self, rows: int) -> Extent:
        """Each expert gets blocks for twice the average rows. If it has more, its blocks loop."""
        if self._choices >= self._matrices:
            return Extent(times=1, over=rows)
        return Extent(times=2 * self._choices, over=self._matrices * rows)

    @property
    def possible_parts(self) -> tuple[int, ...]:
        """Of a panel. A gated one stays whole, as its halves meet."""
        return (1,) if self._call_constants["gated"] else (1, 2, 4)

    def _parts_to_fill(self) -> int:
        """Just over a block for each multiprocessor would leave most of them waiting for those with two."""
        wanted = 1.5 * MULTIPROCESSORS / (self._panels * self._choices)
        return next((each for each in self.possible_parts if each >= wanted), self.possible_parts[-1])

    def _warps_for_depth(self, panel_parts: int = 1) -> int:
        """Few blocks need many warps each, to keep loads in flight; but no more than fit at once."""
        blocks = ceil_div(self._panels * panel_parts * self._choices, MULTIPROCESSORS)
        fitting = max(_RESIDENT_WARPS // blocks, 4)
        return min(1 << fitting.bit_length() - 1, ceil_div(self._slabs, 2 * panel_parts))


def embedding(constants: Constants) -> Launches:
    """The portable kernel reads quantised tables."""
    if not takes_weights(constants) or _FORMATS[Element(int(constants["weight_type"]))][1] < 16:
        return []
    return [(None, Launch("embedding", 8, (FOR_EACH_TOKEN, ONE, ONE), 0, {**constants, "group_slabs": 1}))]
