"""Attention over the paged cache of lib/kernels.h. A workgroup takes one head of one token.

It reads the token's index itself and loops over the keys up to there, so the host need not know how many.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from iree.compiler.dialects import arith

from kvpass.cache_spec import stored_width
from kvpass.cache_types import OVERFLOWS
from kvpass.ir.loops.scalars import Scalar, for_loop, for_range, if_then, scalar, sum_over
from kvpass.ir.pools import CONTEXT, PAGE_COUNTS, SLOTS, STRIDE
from kvpass.targets.kernels.abi import PANEL, Element
from kvpass.targets.portable_gpu.functions import narrow, signed_top, tanh, widen
from kvpass.targets.portable_gpu.workgroup import THREADS, Workgroup

LOWEST = -3.4028234663852886e38
_SLICES = THREADS // PANEL

Elements = Callable[[Scalar], Scalar]  # of a head, by their column


def _wide(number: Scalar | int) -> Scalar:
    """An index as wide as the device's addresses: a cache may have more than 2**32 elements."""
    return Scalar(scalar(number).as_index())


class _Row(NamedTuple):
    """Where one of a sequence's rows is in the cache. A row without a page reads from page 0."""

    has_page: Scalar
    head_start: Scalar
    in_page: Scalar


class _Token:
    """The workgroup's token, and one KV head of its sequence's pages."""

    def __init__(self, workgroup: Workgroup, kv_head: Scalar) -> None:
        constants = workgroup.constants
        self.workgroup, self.constants, self._kv_head = workgroup, constants, kv_head
        self._table = workgroup.page_table()
        slot = workgroup.load_i64("slots", workgroup.y)
        self.index = workgroup.load_i64("indices", workgroup.y)
        self.is_in_cache = (slot < self._table[SLOTS]) & (self.index < self._table[CONTEXT])
        self._stride, self._pages = self._table[STRIDE], self._table[PAGE_COUNTS + constants.pool]
        run = self.is_in_cache.select(slot, 0) * constants.pools + constants.pool
        self._first_entry = run * self._stride + (PAGE_COUNTS + constants.pools)
        widths = constants.key_width, 0 if constants.latent else constants.value_width
        after_queries = 0 if constants.queries_only else constants.kv_heads * sum(widths)
        self.row = workgroup.y * (constants.query_heads * constants.key_width + after_queries)
        self.is_int8 = constants.cache_type == Element.INT8
        self.key_columns, self.value_columns = (
            stored_width(each, "int8") if self.is_int8 else each for each in widths
        )
        self._head_elements = constants.page_rows * (self.key_columns + self.value_columns)
        element = {Element.F32: "f32", Element.INT8: "i8"}.get(constants.cache_type, "i16")
        self._cache = workgroup.sized_buffer(
            "cache", element, _wide(self._pages) * _wide(constants.kv_heads * self._head_elements)
        )

    def find(self, row: Scalar) -> _Row:
        page = self._table[self._first_entry + (row // self.constants.page_rows).at_most(self._stride - 1)]
        has_page = page < self._pages
        head = has_page.select(page, 0) * self.constants.kv_heads + self._kv_head
        return _Row(has_page, _wide(head) * _wide(self._head_elements), row % self.constants.page_rows)

    def key_at(self, row: _Row, column: Scalar) -> Scalar:
        in_block = row.in_page % PANEL
        return row.head_start + _wide((row.in_page - in_block) * self.key_columns + column * PANEL + in_block)

    def value_at(self, row: _Row, column: Scalar) -> Scalar:
        constants, panel = self.constants, column - column % PANEL
        if constants.latent:
            return self.key_at(row, column)
        columns = (self.value_columns - panel).at_most(PANEL)
        in_head = (panel + self.key_columns) * constants.page_rows + row.in_page * columns + column % PANEL
        return row.head_start + _wide(in_head)

    def load(self, row: _Row, column: Scalar, *, is_key: bool) -> Scalar:
        constants, place = self.constants, self.key_at if is_key else self.value_at
        if constants.cache_type == Element.F32:
            return self._cache[place(row, column)]

        def bits(at: Scalar) -> Scalar:
            return self._cache[place(row, at)].cast(arith.extui, "i32")

        if not self.is_int8:
            return widen(bits(column), constants.cache_type, self.workgroup.converts_f16)
        low = column // PANEL * 2 + (
            constants.key_width if is_key or constants.latent else constants.value_width
        )
        return signed_top(bits(column) << 24, 8) * (bits(low) << 16 | bits(low + 1) << 24).bits_as("f32")

    def stored(self, head: Elements, width: int, column: Scalar) -> Scalar:
        """What the cache holds in one column of a key or value."""
        element, value = self.constants.cache_type, head(column.at_most(width - 1))
        if not self.is_int8:
            # Overflow becomes NaN. Compared as integers, as a GPU's compiler may assume finite floats.
            limit = int(np.float32(OVERFLOWS[Element(element).name.lower()]).view(np.int32))
            bits = value.bits_as("i32")
            value = ((bits & 0x7FFFFFFF) < limit).select(bits, 0x7FC00000).bits_as("f32")
            return value if element == Element.F32 else narrow(value, element, self.workgroup.converts_f16)
        byte = column.at_least(width) - width
        first = (column < width).select(column // PANEL, byte // 2) * PANEL

        def larger(at: Scalar, absmax: Scalar) -> list[Scalar]:  # as integers, so that a NaN wins
            return [absmax.at_least(head(at).bits_as("i32") & 0x7FFFFFFF)]

        (absmax,) = for_loop(first.at_most(width), (first + PANEL).at_most(width), 1, [0], larger)
        scale = (((absmax.bits_as("f32") / 127.0).bits_as("i32") + 0xFFFF) >> 16).at_most(0x7FC0)
        code = (value / (scale << 16).bits_as("f32").at_least(1e-37) + 256.5).to_integer()
        return (column < width).select(code, scale >> byte % 2 * 8).cast(arith.trunci, "i8")

    def store(self, at: Scalar, stored: Scalar) -> None:
        self._cache[at] = stored

    def held_before(self, index: Scalar) -> Scalar:
        return (
            index + (self.constants.token_parts - 1 - self.constants.token_part)
        ) // self.constants.token_parts

    def normalised(self, head: Elements, width: int, first_weight: int) -> Elements:
        """Applies an RMS norm. It has barriers, so every thread must call it."""
        workgroup = self.workgroup
        squares = workgroup.reduce(sum_over(workgroup.thread, width, THREADS, lambda at: head(at) * head(at)))
        factor = 1.0 / (squares / float(width) + self.constants.epsilon).apply("sqrt")
        return lambda at: head(at) * factor * workgroup.buffer("norm_weights")[at + first_weight]

    def rotated(self, head: Elements) -> Elements:
        workgroup, start, width = self.workgroup, self.constants.rotary_start, self.constants.rotary_width

        def element(at: Scalar) -> Scalar:
            inside = (at.at_least(start) - start).at_most(width - 1)
            cos, sin = (workgroup.buffer(name)[workgroup.y * width + inside] for name in ("cos", "sin"))
            partner = (
                inside + 1 - inside % 2 * 2 if self.constants.interleaved else (inside + width // 2) % width
            )
            partner_term = head(partner + start) * (inside < partner).select(-1.0, 1.0)
            return (inside + start).equals(at).select(head(at) * cos + partner_term * sin, head(at))

        return element if width else head

    def prepared(self, head: Scalar, *, is_key: bool) -> Elements:
        """A head after its norm and RoPE. The key heads follow the query heads."""
        width, qkv = self.constants.key_width, self.workgroup.buffer("qkv")
        start = self.row + head * width

        def projected(at: Scalar) -> Scalar:
            return qkv[start + at]

        if not self.workgroup.has("norm_weights"):
            return self.rotated(projected)
        if self.constants.norms_last:
            return self.normalised(self.rotated(projected), width, is_key * width)
        return self.rotated(self.normalised(projected, width, is_key * width))

    def new_value(self, kv_head: Scalar) -> Elements:
        constants, qkv = self.constants, self.workgroup.buffer("qkv")
        start = (
            self.row
            + (constants.query_heads + constants.kv_heads) * constants.key_width
            + kv_head * constants.value_width
        )

        def element(at: Scalar) -> Scalar:
            return qkv[start + at]

        return (
            self.normalised(element, constants.value_width, 2 * constants.key_width)
            if constants.has_value_norm
            else element
        )


def write_cache(workgroup: Workgroup) -> None:
    constants, token = workgroup.constants, _Token(workgroup, workgroup.x)
    key = token.prepared(workgroup.x + constants.query_heads, is_key=True)
    new_value = token.new_value(workgroup.x)
    row = token.find(token.index // constants.token_parts)
    is_own = (
        token.is_in_cache & row.has_page & (token.index % constants.token_parts).equals(constants.token_part)
    )
    # One loop for both: Mesa's software driver loses the 16-bit stores of a second.
    with if_then(is_own), for_range(workgroup.thread, token.key_columns + token.value_columns, THREADS) as at:
        column = at.at_most(token.key_columns - 1)
        place, element = token.key_at(row, column), token.stored(key, constants.key_width, column)
        if not constants.latent:
            is_key, column = at < token.key_columns, at.at_least(token.key_columns) - token.key_columns
            value = token.stored(new_value, constants.value_width, column)
            place = is_key.select(place, token.value_at(row, column))
            element = is_key.select(element, value)
        token.store(place, element)


def _score(token: _Token, row: Scalar) -> Scalar:
    workgroup, constants = token.workgroup, token.constants
    query, stored = workgroup.shared("query", constants.key_width), token.find(row)
    score = sum_over(0, constants.key_width, 1, lambda at: query[at] * token.load(stored, at, is_key=True))
    if constants.soft_cap:
        score = tanh(score / float(constants.soft_cap)) * float(constants.soft_cap)
    if workgroup.has("slopes"):
        distance = token.index - (row * constants.token_parts + constants.token_part)
        score = score - workgroup.buffer("slopes")[workgroup.x] * distance.to_float()
    return score


def attend(workgroup: Workgroup) -> None:
    """The softmax runs online, over as many keys at a time as there are threads."""
    constants, thread, head = workgroup.constants, workgroup.thread, workgroup.x
    token = _Token(workgroup, workgroup.load_i64("head_map", head))
    weights = workgroup.shared("weights", THREADS)
    query = token.prepared(head, is_key=False)
    with for_range(thread, constants.key_width, THREADS) as at:
        workgroup.shared("query", constants.key_width)[at] = query(at) * float(constants.scale)
    workgroup.barrier()

    end = token.is_in_cache.select(token.held_before(token.index + 1), 0)
    seen = token.index % constants.window + 1 if constants.chunked else constants.window
    first = token.held_before((token.index + 1).at_least(seen) - seen) if constants.window else scalar(0)
    columns = [thread % PANEL + start for start in range(0, constants.value_width, PANEL)]

    def take_span(start: Scalar, row_max: Scalar, exp_sum: Scalar, *sums: Scalar) -> list[Scalar]:
        score = _score(token, (start + thread).at_most(end - 1))
        new_max = row_max.at_least(workgroup.reduce(score, Scalar.at_least))
        weights[thread] = weight = (start + thread < end).select((score - new_max).apply("exp"), 0.0)
        decay = (row_max - new_max).apply("exp")
        new_exp_sum = exp_sum * decay + workgroup.reduce(weight)

        def add_value(at: Scalar, *so_far: Scalar) -> list[Scalar]:
            row = token.find(start + at)
            values = (
                token.load(row, column.at_most(constants.value_width - 1), is_key=False) for column in columns
            )
            return [each + weights[at] * value for each, value in zip(so_far, values, strict=True)]

        count = (end - start).at_most(THREADS)
        new_sums = for_loop(thread // PANEL, count, _SLICES, [each * decay for each in sums], add_value)
        workgroup.barrier()
        return [new_max, new_exp_sum, *new_sums]

    before = (workgroup.buffer("sinks")[head], 1.0) if workgroup.has("sinks") else (LOWEST, 0.0)
    row_max, exp_sum, *sums = for_loop(
        first.at_most(end), end, THREADS, [*before, *[0.0] * len(columns)], take_span
    )
    # The sum is at least 1, unless the token sees nothing.
    number, exp_sum = workgroup.y * constants.query_heads + head, (exp_sum < 1.0).select(1.0, exp_sum)
    for column, each in zip(columns, sums, strict=True):
        weights[thread] = each
        workgroup.barrier()
        with if_then((thread < PANEL) & (column < constants.value_width)):
            workgroup.buffer("out")[number * constants.value_width + column] = (
                sum_over(thread, THREADS, PANEL, weights.__getitem__) / exp_sum
            )
        workgroup.barrier()
    if workgroup.has("lse"):
        with if_then(thread.equals(0)):
            workgroup.buffer("lse")[number] = row_max + exp_sum.apply("log")
