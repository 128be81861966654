"""Attention over the paged cache of lib/kernels.h. A workgroup takes one head of one token.

It reads the token's index itself and loops over the keys up to there, so the host need not know how many.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from iree.compiler.dialects import arith

from kvpass.cache_spec import stored_width
from kvpass.cache_types import OVERFLOWS
from kvpass.ir.loops.scalars import Scalar, each_of, fold, only_if, scalar, total
from kvpass.ir.pools import CONTEXT, PAGE_COUNTS, SLOTS, STRIDE
from kvpass.targets.kernels.abi import PANEL, Element
from kvpass.targets.portable_gpu.functions import narrow, signed_top, tanh, widen
from kvpass.targets.portable_gpu.workgroup import THREADS, Workgroup

LOWEST = -3.4028234663852886e38
_SLICES = THREADS // PANEL

Elements = Callable[[Scalar], Scalar]  # of a head, by their column


def _wide(number: Scalar | int) -> Scalar:
    """As wide as the device's addresses: a cache may have more than 2**32 elements."""
    return Scalar(scalar(number).as_index())


class _Row(NamedTuple):
    """Where a sequence's row is. Without a page, it reads as page 0."""

    has_page: Scalar
    head_start: Scalar
    in_page: Scalar


class _Token:
    """The workgroup's token, and one KV head of its sequence's pages."""

    def __init__(self, group: Workgroup, kv_head: Scalar) -> None:
        self.group, self.given, self._kv_head = group, (given := group.constants), kv_head
        self._table = group.page_table()
        slot, self.index = group.listed("slots", group.y), group.listed("indices", group.y)
        self.is_in_cache = (slot < self._table[SLOTS]) & (self.index < self._table[CONTEXT])
        self._stride, self._pages = self._table[STRIDE], self._table[PAGE_COUNTS + given.pool]
        run = self.is_in_cache.select(slot, 0) * given.pools + given.pool
        self._first_entry = run * self._stride + (PAGE_COUNTS + given.pools)
        widths = given.key_width, 0 if given.latent else given.value_width
        after_queries = 0 if given.queries_only else given.kv_heads * sum(widths)
        self.row = group.y * (given.query_heads * given.key_width + after_queries)
        self.is_int8 = given.cache_type == Element.INT8
        self.key_columns, self.value_columns = (
            stored_width(each, "int8") if self.is_int8 else each for each in widths
        )
        self._head_elements = given.page_rows * (self.key_columns + self.value_columns)
        element = {Element.F32: "f32", Element.INT8: "i8"}.get(given.cache_type, "i16")
        self._cache = group.sized_buffer(
            "cache", element, _wide(self._pages) * _wide(given.kv_heads * self._head_elements)
        )

    def find(self, row: Scalar) -> _Row:
        page = self._table[self._first_entry + (row // self.given.page_rows).at_most(self._stride - 1)]
        has_page = page < self._pages
        head = has_page.select(page, 0) * self.given.kv_heads + self._kv_head
        return _Row(has_page, _wide(head) * _wide(self._head_elements), row % self.given.page_rows)

    def key_at(self, row: _Row, column: Scalar) -> Scalar:
        in_block = row.in_page % PANEL
        return row.head_start + _wide((row.in_page - in_block) * self.key_columns + column * PANEL + in_block)

    def value_at(self, row: _Row, column: Scalar) -> Scalar:
        given, panel = self.given, column - column % PANEL
        if given.latent:
            return self.key_at(row, column)
        columns = (self.value_columns - panel).at_most(PANEL)
        in_head = (panel + self.key_columns) * given.page_rows + row.in_page * columns + column % PANEL
        return row.head_start + _wide(in_head)

    def load(self, row: _Row, column: Scalar, *, is_key: bool) -> Scalar:
        given, place = self.given, self.key_at if is_key else self.value_at
        if given.cache_type == Element.F32:
            return self._cache[place(row, column)]

        def bits(at: Scalar) -> Scalar:
            return self._cache[place(row, at)].cast(arith.extui, "i32")

        if not self.is_int8:
            return widen(bits(column), given.cache_type, self.group.converts_f16)
        low = column // PANEL * 2 + (given.key_width if is_key or given.latent else given.value_width)
        return signed_top(bits(column) << 24, 8) * (bits(low) << 16 | bits(low + 1) << 24).bits_as("f32")

    def stored(self, head: Elements, width: int, column: Scalar) -> Scalar:
        """What the cache holds in one column of a key or value."""
        element, value = self.given.cache_type, head(column.at_most(width - 1))
        if not self.is_int8:
            # On the bits, as a GPU's compiler may take it that floats are finite.
            limit = int(np.float32(OVERFLOWS[Element(element).name.lower()]).view(np.int32))
            bits = value.bits_as("i32")
            value = ((bits & 0x7FFFFFFF) < limit).select(bits, 0x7FC00000).bits_as("f32")
            return value if element == Element.F32 else narrow(value, element, self.group.converts_f16)
        byte = column.at_least(width) - width
        first = (column < width).select(column // PANEL, byte // 2) * PANEL

        def larger(at: Scalar, peak: Scalar) -> list[Scalar]:  # as integers, so that a NaN wins
            return [peak.at_least(head(at).bits_as("i32") & 0x7FFFFFFF)]

        (peak,) = fold(first.at_most(width), (first + PANEL).at_most(width), 1, [0], larger)
        scale = (((peak.bits_as("f32") / 127.0).bits_as("i32") + 0xFFFF) >> 16).at_most(0x7FC0)
        code = (value / (scale << 16).bits_as("f32").at_least(1e-37) + 256.5).to_integer()
        return (column < width).select(code, scale >> byte % 2 * 8).cast(arith.trunci, "i8")

    def store(self, at: Scalar, stored: Scalar) -> None:
        self._cache[at] = stored

    def held_before(self, index: Scalar) -> Scalar:
        return (index + (self.given.token_parts - 1 - self.given.token_part)) // self.given.token_parts

    def normalised(self, head: Elements, width: int, first_weight: int) -> Elements:
        """All of the workgroup must call this."""
        group = self.group
        squares = group.reduce(total(group.thread, width, THREADS, lambda at: head(at) * head(at)))
        factor = 1.0 / (squares / float(width) + self.given.epsilon).apply("sqrt")
        return lambda at: head(at) * factor * group.buffer("norm_weights")[at + first_weight]

    def rotated(self, head: Elements) -> Elements:
        group, start, width = self.group, self.given.rotary_start, self.given.rotary_width

        def element(at: Scalar) -> Scalar:
            inside = (at.at_least(start) - start).at_most(width - 1)
            cos, sin = (group.buffer(name)[group.y * width + inside] for name in ("cos", "sin"))
            partner = inside + 1 - inside % 2 * 2 if self.given.interleaved else (inside + width // 2) % width
            turned = head(partner + start) * (inside < partner).select(-1.0, 1.0)
            return (inside + start).equals(at).select(head(at) * cos + turned * sin, head(at))

        return element if width else head

    def prepared(self, head: Scalar, *, is_key: bool) -> Elements:
        """Normalised and rotated. The key heads follow the query heads."""
        width, qkv = self.given.key_width, self.group.buffer("qkv")
        start = self.row + head * width

        def given(at: Scalar) -> Scalar:
            return qkv[start + at]

        if not self.group.has("norm_weights"):
            return self.rotated(given)
        if self.given.norms_last:
            return self.normalised(self.rotated(given), width, is_key * width)
        return self.rotated(self.normalised(given, width, is_key * width))

    def new_value(self, kv_head: Scalar) -> Elements:
        given, qkv = self.given, self.group.buffer("qkv")
        start = (
            self.row + (given.query_heads + given.kv_heads) * given.key_width + kv_head * given.value_width
        )

        def element(at: Scalar) -> Scalar:
            return qkv[start + at]

        return (
            self.normalised(element, given.value_width, 2 * given.key_width)
            if given.has_value_norm
            else element
        )


def write_cache(group: Workgroup) -> None:
    given, token = group.constants, _Token(group, group.x)
    key, new_value = token.prepared(group.x + given.query_heads, is_key=True), token.new_value(group.x)
    row = token.find(token.index // given.token_parts)
    is_own = token.is_in_cache & row.has_page & (token.index % given.token_parts).equals(given.token_part)
    # One loop for both: Mesa's software driver loses the 16-bit stores of a second.
    with only_if(is_own), each_of(group.thread, token.key_columns + token.value_columns, THREADS) as at:
        column = at.at_most(token.key_columns - 1)
        place, element = token.key_at(row, column), token.stored(key, given.key_width, column)
        if not given.latent:
            is_key, column = at < token.key_columns, at.at_least(token.key_columns) - token.key_columns
            value = token.stored(new_value, given.value_width, column)
            place, element = (
                is_key.select(place, token.value_at(row, column)),
                is_key.select(element, value),
            )
        token.store(place, element)


def _score(token: _Token, row: Scalar) -> Scalar:
    group, given = token.group, token.given
    query, stored = group.shared("query", given.key_width), token.find(row)
    score = total(0, given.key_width, 1, lambda at: query[at] * token.load(stored, at, is_key=True))
    if given.soft_cap:
        score = tanh(score / float(given.soft_cap)) * float(given.soft_cap)
    if group.has("slopes"):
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
    seen = token.index % given.window + 1 if given.chunked else given.window
    first = token.held_before((token.index + 1).at_least(seen) - seen) if given.window else scalar(0)
    columns = [thread % PANEL + start for start in range(0, given.value_width, PANEL)]

    def take_span(start: Scalar, peak: Scalar, mass: Scalar, *sums: Scalar) -> list[Scalar]:
        score = _score(token, (start + thread).at_most(end - 1))
        new_peak = peak.at_least(group.reduce(score, Scalar.at_least))
        weights[thread] = weight = (start + thread < end).select((score - new_peak).apply("exp"), 0.0)
        decay = (peak - new_peak).apply("exp")
        new_mass = mass * decay + group.reduce(weight)

        def add_value(at: Scalar, *so_far: Scalar) -> list[Scalar]:
            row = token.find(start + at)
            values = (
                token.load(row, column.at_most(given.value_width - 1), is_key=False) for column in columns
            )
            return [each + weights[at] * value for each, value in zip(so_far, values, strict=True)]

        count = (end - start).at_most(THREADS)
        new_sums = fold(thread // PANEL, count, _SLICES, [each * decay for each in sums], add_value)
        group.barrier()
        return [new_peak, new_mass, *new_sums]

    before = (group.buffer("sinks")[head], 1.0) if group.has("sinks") else (LOWEST, 0.0)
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
    if group.has("lse"):
        with only_if(thread.equals(0)):
            group.buffer("lse")[number] = peak + mass.apply("log")
