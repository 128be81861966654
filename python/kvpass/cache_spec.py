"""What a layer remembers, and the pools of pages that hold it: for the plan, the IR and the manifest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvpass.cache_types import SCALED_COLUMNS, STORAGE

CHUNK_TOKENS = 512  # the most in one call, which bounds the activations' memory
ROLLBACK_TOKENS = 16  # a sliding layer keeps this many beyond its window, so that a draft can be cropped


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def stored_width(width: int, dtype: str) -> int:
    """In int8, a key or value ends with the two bytes of a bf16 scale for each SCALED_COLUMNS."""
    return width + 2 * ceil_div(width, SCALED_COLUMNS) if dtype == "int8" else width


@dataclass(frozen=True, order=True)
class Pool:
    """Layers that need the same pages of a sequence. A number stands for a page of each, on each device."""

    window: int  # 0 if they see the whole context
    page_tokens: int  # on all devices together

    def pages_held(self, context: int) -> int:
        """The most that one sequence holds between calls."""
        whole = ceil_div(context, self.page_tokens)
        seen = ceil_div(self.window + ROLLBACK_TOKENS - 1, self.page_tokens) + 1
        return min(whole, seen) if self.window else whole

    def default_pages(self, context: int, sequences: int) -> int:
        """For that many full sequences, and in sliding layers for one call's new tokens too."""
        room = ceil_div(CHUNK_TOKENS, self.page_tokens)
        return min(
            sequences * ceil_div(context, self.page_tokens), sequences * self.pages_held(context) + room
        )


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

    @property
    def kind(self) -> str:
        return "latent" if not self.value_width else "sliding" if self.window else "full"

    @property
    def page_rows(self) -> int:
        """The tokens in a page, on this device. Whole blocks of the kernels' keys."""
        return 64 if self.token_parts == 1 else 32

    @property
    def pool(self) -> Pool:
        return Pool(self.window, self.page_rows * self.token_parts)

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


def pools_of(specs: Iterable[CacheSpec]) -> list[Pool]:
    """In the order in which the module numbers them."""
    return sorted({spec.pool for spec in specs})


def pages_within(
    pools: Sequence[Pool], context: int, sequences: int, fits: Callable[[list[int]], bool]
) -> tuple[int, list[int]]:
    """The most tokens, of all sequences together, whose pages `fits`; and those pages, for each pool.

    Sliding layers take no more than the sequences can use, unless there are no others.
    """

    def pages_for(tokens: int) -> list[int]:
        counts = [ceil_div(tokens, pool.page_tokens) for pool in pools]
        if all(pool.window for pool in pools):
            return counts
        return [
            min(count, pool.default_pages(context, sequences)) if pool.window else count
            for pool, count in zip(pools, counts, strict=True)
        ]

    fitting, too_many = 0, 2**48
    while too_many - fitting > 1:
        middle = (fitting + too_many) // 2
        fitting, too_many = (middle, too_many) if fits(pages_for(middle)) else (fitting, middle)
    return fitting, pages_for(fitting)


def bytes_per_device(pages: Iterable[int], page_bytes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """Of that many pages in each pool, whose pages have those bytes on each device."""
    by_pool = ([count * size for size in sizes] for count, sizes in zip(pages, page_bytes, strict=True))
    return tuple(map(sum, zip(*by_pool, strict=True)))
