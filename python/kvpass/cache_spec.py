"""What a layer remembers, and the pools of pages that hold it: for the plan, the IR and the manifest."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod

from kvpass.cache_types import SCALED_COLUMNS, STORAGE

CHUNK_TOKENS = 512  # the most in one call, which bounds the activations' memory
ROLLBACK_TOKENS = 16  # a sliding layer keeps this many beyond its window, so that a draft can be cropped


# A state pool's entries in a slot's page table: the running page, then a length and a page for each snapshot.
STATE_ENTRIES = 31
# A sequence keeps its state at these lengths, so a crop or a prefix reuses at least a quarter of itself.
MILESTONES = tuple(96 * 4**power for power in range(12))
_SPARE_SNAPSHOTS = 4  # for the end of a prompt, and for the latest tokens


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def stored_width(width: int, dtype: str) -> int:
    """In int8, a key or value ends with the two bytes of a bf16 scale for each SCALED_COLUMNS."""
    return width + 2 * ceil_div(width, SCALED_COLUMNS) if dtype == "int8" else width


@dataclass(frozen=True, order=True)
class Pool:
    """Layers that need the same pages of a sequence. A page number is the same in all, on every device."""

    window: int  # 0 if they see the whole context
    page_tokens: int  # on all devices together; 0 if a page is the recurrent layers' state, at any length
    chunked: bool = False  # the window starts at a multiple of its length, and does not slide

    def first_seen(self, index: int) -> int:
        """The first token that the one at `index` attends to."""
        if not self.window:
            return 0
        return index - index % self.window if self.chunked else max(index + 1 - self.window, 0)

    def first_seeing_from(self, index: int) -> int:
        """The first token that attends to none before `index`, which is positive."""
        return ceil_div(index, self.window) * self.window if self.chunked else index + self.window - 1

    @property
    def holds_state(self) -> bool:
        return not self.page_tokens

    def pages_held(self, context: int) -> int:
        """The most that one sequence holds between calls."""
        if self.holds_state:
            return 1
        whole = ceil_div(context, self.page_tokens)
        seen = ceil_div(self.window + ROLLBACK_TOKENS - 1, self.page_tokens) + 1
        return min(whole, seen) if self.window else whole

    def default_pages(self, context: int, sequences: int) -> int:
        """For that many full sequences, and in sliding layers for one call's new tokens too."""
        if self.holds_state:  # a draft is checked in a copy
            return 2 * sequences + _SPARE_SNAPSHOTS + sum(length < context for length in MILESTONES)
        room = ceil_div(CHUNK_TOKENS, self.page_tokens)
        return min(
            sequences * ceil_div(context, self.page_tokens), sequences * self.pages_held(context) + room
        )


STATE_POOL = Pool(0, 0)  # the last of a module's pools, if it has it


@dataclass(frozen=True)
class CacheSpec:
    """One layer's cache on one device."""

    kv_heads: int
    key_width: int
    value_width: int  # 0 in a latent layer, whose value is its key's first columns
    dtype: str
    window: int = 0  # pages that have left it are freed
    token_part: int = 0  # the device holds the tokens whose index % token_parts is this
    token_parts: int = 1
    chunked: bool = False

    @property
    def kind(self) -> str:
        span = "chunked" if self.chunked else "sliding" if self.window else "full"
        return span if self.value_width else "latent"

    @property
    def page_rows(self) -> int:
        """The tokens in a page, on this device: a multiple of the kernels' block of keys."""
        return 64 if self.token_parts == 1 else 32

    @property
    def pool(self) -> Pool:
        return Pool(self.window, self.page_rows * self.token_parts, self.chunked)

    @property
    def widths(self) -> dict[str, int]:
        """As they are stored."""
        parts = {"keys": self.key_width, "values": self.value_width}
        return {part: stored_width(width, self.dtype) for part, width in parts.items() if width}

    @property
    def page_elements(self) -> int:
        return self.kv_heads * self.page_rows * sum(self.widths.values())

    @property
    def page_bytes(self) -> int:
        return self.page_elements * STORAGE[self.dtype].itemsize


@dataclass(frozen=True)
class StateSpec:
    """One recurrent op's state on one device, in f32."""

    shape: list[int]  # a scan's heads, key width and value width; a convolution's past tokens and channels
    axis: int  # which of those the devices divide
    held: list[list[int]]  # along that axis, runs of the model's own numbers

    @property
    def page_elements(self) -> int:
        return prod(self.shape)

    @property
    def page_bytes(self) -> int:
        return 4 * self.page_elements


def table_stride(pools: Sequence[Pool], context: int) -> int:
    """A slot's entries in the page table, for each pool."""
    return max(STATE_ENTRIES if pool.holds_state else ceil_div(context, pool.page_tokens) for pool in pools)


def pools_of(specs: Iterable[CacheSpec]) -> list[Pool]:
    """In the order in which the module numbers them."""
    return sorted({spec.pool for spec in specs})


def pages_within(
    pools: Sequence[Pool], context: int, sequences: int, fits: Callable[[list[int]], bool]
) -> tuple[int, list[int]]:
    """The most tokens, of all sequences together, whose pages `fits`; and those pages, for each pool.

    Sliding layers take no more than the sequences can use, unless there are no others. State keeps its share
    of the default, but short sequences get a page each before any has a snapshot.
    """
    all_slide = all(pool.window for pool in pools if not pool.holds_state)

    def pages_in(pool: Pool, tokens: int) -> int:
        default = pool.default_pages(context, sequences)
        if pool.holds_state:
            return max(default * tokens // (sequences * context), min(ceil_div(tokens, 256), sequences + 1))
        count = ceil_div(tokens, pool.page_tokens)
        return min(count, default) if pool.window and not all_slide else count

    def pages_for(tokens: int) -> list[int]:
        return [pages_in(pool, tokens) for pool in pools]

    fitting = bisect_left(range(1, 2**48), True, key=lambda tokens: not fits(pages_for(tokens)))
    return fitting, pages_for(fitting)


def bytes_per_device(pages: Iterable[int], page_bytes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """Of that many pages in each pool, whose pages have those bytes on each device."""
    by_pool = ([count * size for size in sizes] for count, sizes in zip(pages, page_bytes, strict=True))
    return tuple(map(sum, zip(*by_pool, strict=True)))


def runs_of(numbers: Iterable[int]) -> list[list[int]]:
    """A start and a stop for each run of consecutive ones."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number:
            runs[-1][1] += 1
        else:
            runs.append([number, number + 1])
    return runs


def numbers_in(runs: Iterable[Sequence[int]]) -> list[int]:
    return [number for start, stop in runs for number in range(start, stop)]
