"""Attention over the in-place cache of lib/kernels.h. A workgroup takes one head of one token.

It reads the token's index itself and loops over the keys up to there, so the host need not know how many.
"""

from collections.abc import Callable

from iree.compiler.dialects import arith

from kvpass.targets.gpu.functions import narrow, tanh, widen
from kvpass.targets.gpu.scalars import Scalar, each_of, fold, only_if, scalar, total
from kvpass.targets.gpu.workgroup import THREADS, Workgroup
from kvpass.targets.kernels.abi import PANEL, Element

LOWEST = -3.4028234663852886e38
_SLICES = THREADS // PANEL


class _Token:
    """The workgroup's token, and one KV head of its slot in the cache."""

    def __init__(self, group: Workgroup, kv_head: Scalar) -> None:
        self.group, self.given = group, (given := group.constants)
        slot, self.index = group.listed("slots", group.y), group.listed("indices", group.y)
        limit = 2**30 if given.ring else given.capacity * given.token_parts
        self.is_in_cache = (slot < given.slot_count) & (self.index < limit)
        self.cached_width = cached_width = given.key_width + (0 if given.latent else given.value_width)
        self.row = group.y * (given.query_heads * given.key_width + given.kv_heads * cached_width)
        self._keys = (slot * given.kv_heads + kv_head) * (given.capacity * cached_width)
        self._cache = group.buffer("cache", "f32" if given.cache_type == Element.F32 else "i16")

    def key_at(self, row: Scalar, column: Scalar) -> Scalar:
        block = row - row % PANEL
        block_tokens = (self.given.capacity - block).at_most(PANEL)
        return self._keys + block * self.given.key_width + column * block_tokens + row % PANEL

    def value_at(self, row: Scalar, column: Scalar) -> Scalar:
        given, panel = self.given, column - column % PANEL
        if given.latent:
            return self.key_at(row, column)
        columns = (given.value_width - panel).at_most(PANEL)
        return self._keys + (panel + given.key_width) * given.capacity + row * columns + column % PANEL

    def load(self, at: Scalar) -> Scalar:
        element, stored = self.given.cache_type, self._cache[at]
        return (
            stored
            if element == Element.F32
            else widen(stored.cast(arith.extui, "i32"), element, self.group.converts_f16)
        )

    def store(self, at: Scalar, value: Scalar) -> None:
        element = self.given.cache_type
        self._cache[at] = value if element == Element.F32 else narrow(value, element, self.group.converts_f16)

    def held_before(self, index: Scalar) -> Scalar:
        return (index + (self.given.token_parts - 1 - self.given.token_part)) // self.given.token_parts

    def prepared(self, head: Scalar, *, is_key: bool) -> Callable[[Scalar], Scalar]:
        """Gives a head's elements, normalised and rotated. The key heads follow the query heads."""
        group, given, qkv = self.group, self.given, self.group.buffer("qkv")
        width, half, start = given.key_width, given.rotary_width // 2, self.row + head * given.key_width
        if given.has_norm:
            squares = group.reduce(
                total(group.thread, width, THREADS, lambda at: qkv[start + at] * qkv[start + at])
            )
            factor = 1.0 / (squares / float(width) + given.epsilon).apply("sqrt")

        def normalised(at: Scalar) -> Scalar:
            element = qkv[start + at]
            return (
                element * factor * group.buffer("norm_weights")[at + is_key * width]
                if given.has_norm
                else element
            )

        def rotated(at: Scalar) -> Scalar:
            inside = at.at_most(given.rotary_width - 1)
            cos, sin = (group.buffer(name)[group.y * given.rotary_width + inside] for name in ("cos", "sin"))
            turned = normalised((inside + half) % given.rotary_width) * (inside < half).select(-1.0, 1.0)
            return (at < given.rotary_width).select(normalised(at) * cos + turned * sin, normalised(at))

        return rotated if half else normalised


def write_cache(group: Workgroup) -> None:
    given, token = group.constants, _Token(group, group.x)
    key = token.prepared(group.x + given.query_heads, is_key=True)
    with only_if(token.is_in_cache & (token.index % given.token_parts).equals(given.token_part)):
        row = token.index // given.token_parts % given.capacity
        values = (
            token.row + (given.query_heads + given.kv_heads) * given.key_width + group.x * given.value_width
        )
        # One loop for both: Mesa's software driver loses the 16-bit stores of a second.
        with each_of(group.thread, token.cached_width, THREADS) as at:
            column = at.at_most(given.key_width - 1)
            place, element = token.key_at(row, column), key(column)
            if not given.latent:
                is_key, column = at < given.key_width, at.at_least(given.key_width) - given.key_width
                place = is_key.select(place, token.value_at(row, column))
                element = is_key.select(element, group.buffer("qkv")[values + column])
            token.store(place, element)


def _score(token: _Token, row: Scalar) -> Scalar:
    group, given = token.group, token.given
    query, stored = group.shared("query", given.key_width), row % given.capacity
    score = total(0, given.key_width, 1, lambda at: query[at] * token.load(token.key_at(stored, at)))
    if given.soft_cap:
        score = tanh(score / float(given.soft_cap)) * float(given.soft_cap)
    if given.has_slopes:
        distance = token.index - (row * given.token_parts + given.token_part)
        score = score - group.buffer("slopes")[group.x] * distance.to_float()
    return score


def attend(group: Workgroup) -> None:
    """The softmax runs online, over as many keys at a time as there are threads."""
    given, thread, head = group.constants, group.thread, group.x
    token, weights = _Token(group, group.listed("head_map", head)), group.shared("weights", THREADS)
    query = token.prepared(head, is_key=False)
    with each_of(thread, given.key_width, THREADS) as at:
        group.shared("query", given.key_width)[at] = query(at) * float(given.scale)
    group.barrier()

    end = token.is_in_cache.select(token.held_before(token.index + 1), 0)
    first = (
        token.held_before((token.index + 1).at_least(given.window) - given.window)
        if given.window
        else scalar(0)
    )
    columns = [thread % PANEL + start for start in range(0, given.value_width, PANEL)]

    def take_span(start: Scalar, peak: Scalar, mass: Scalar, *sums: Scalar) -> list[Scalar]:
        score = _score(token, (start + thread).at_most(end - 1))
        new_peak = peak.at_least(group.reduce(score, Scalar.at_least))
        weights[thread] = weight = (start + thread < end).select((score - new_peak).apply("exp"), 0.0)
        decay = (peak - new_peak).apply("exp")
        new_mass = mass * decay + group.reduce(weight)

        def add_value(at: Scalar, *so_far: Scalar) -> list[Scalar]:
            row = (start + at) % given.capacity
            values = (
                token.load(token.value_at(row, column.at_most(given.value_width - 1))) for column in columns
            )
            return [each + weights[at] * value for each, value in zip(so_far, values, strict=True)]

        count = (end - start).at_most(THREADS)
        new_sums = fold(thread // PANEL, count, _SLICES, [each * decay for each in sums], add_value)
        group.barrier()
        return [new_peak, new_mass, *new_sums]

    before = (group.buffer("sinks")[head], 1.0) if given.has_sinks else (LOWEST, 0.0)
    peak, mass, *sums = fold(first.at_most(end), end, THREADS, [*before, *[0.0] * len(columns)], take_span)
    # The mass is at least 1, unless the token sees nothing.
    number, mass = group.y * given.query_heads + head, (mass < 1.0).select(1.0, mass)
    for column, each in zip(columns, sums, strict=True):
        weights[thread] = each
        group.barrier()
        with only_if((thread < PANEL) & (column < given.value_width)):
            group.buffer("out")[number * given.value_width + column] = (
                total(thread, THREADS, PANEL, weights.__getitem__) / mass
            )
        group.barrier()
    if given.has_lse:
        with only_if(thread.equals(0)):
            group.buffer("lse")[number] = peak + mass.apply("log")
