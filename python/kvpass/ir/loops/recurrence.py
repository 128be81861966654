"""The recurrent ops, for one lane: a convolution's channel, or one column of a scan's head.

A lane takes a call's tokens in order, and meets no other lane. lib/kernels.h says where the state is.
"""

from collections.abc import Callable, Mapping

from kvpass.cache_spec import STATE_ENTRIES
from kvpass.ir.loops.buffers import Buffers
from kvpass.ir.loops.scalars import Scalar, each_of, fold, only_if, total
from kvpass.ir.pools import CONTEXT, PAGE_COUNTS, SLOTS, STRIDE

_NO_PAGE = 2**32 - 1


def lanes_of(constants: Mapping[str, float]) -> int:
    return int(
        constants["channels"] if "channels" in constants else constants["heads"] * constants["value_width"]
    )


class _Lane:
    """Its state in a page is `rows` floats, from `first` on and `step` apart."""

    def __init__(self, buffers: Buffers, number: Scalar, rows: int, first: Scalar, step: int) -> None:
        self._buffers, self._number, self._rows, self._first, self._step = buffers, number, rows, first, step
        self._lanes, self._table = lanes_of(vars(buffers.constants)), buffers.page_table()
        self._pages = self._table[PAGE_COUNTS + buffers.constants.pool]
        self.state = buffers.sized_buffer("state", "f32", self._pages * (rows * self._lanes))

    def run(self, advance: Callable[[Scalar, Callable[[Scalar], Scalar]], Scalar]) -> None:
        """`advance` takes a token and the place of each row, changes the state, and gives the result."""
        buffers, given, table = self._buffers, self._buffers.constants, self._table
        with each_of(0, buffers.sizes[0], 1) as token:
            slot, index = buffers.listed("slots", token), buffers.listed("indices", token)
            is_inside = (slot < table[SLOTS]) & (index < table[CONTEXT])
            entries = (is_inside.select(slot, 0) * given.pools + given.pool) * table[STRIDE]
            entries += PAGE_COUNTS + given.pools
            page, out = table[entries], token * self._lanes + self._number
            buffers.buffer("out")[out] = 0.0
            with only_if(is_inside & (page < self._pages)):
                source = self._snapshot(entries, index)
                with only_if(index.equals(0) | (source < self._pages)):
                    self._copy(source.at_most(self._pages - 1), page, index.equals(0))
                buffers.buffer("out")[out] = advance(token, lambda row: self._place(page, row))
                with only_if((kept := self._snapshot(entries, index + 1)) < self._pages):
                    self._copy(page, kept, index.equals(_NO_PAGE))

    def _place(self, page: Scalar, row: Scalar) -> Scalar:
        return page * (self._rows * self._lanes) + self._first + row * self._step

    def _snapshot(self, entries: Scalar, length: Scalar) -> Scalar:
        def find(at: Scalar, page: Scalar) -> list[Scalar]:
            return [self._table[entries + at].equals(length).select(self._table[entries + at + 1], page)]

        return fold(1, STATE_ENTRIES, 2, [_NO_PAGE], find)[0]

    def _copy(self, source: Scalar, destination: Scalar, clears: Scalar) -> None:
        with each_of(0, self._rows, 1) as row:
            self.state[self._place(destination, row)] = clears.select(
                0.0, self.state[self._place(source, row)]
            )


def convolve_channel(
    buffers: Buffers, channel: Scalar, activate: Callable[[Scalar], Scalar] = lambda x: x
) -> None:
    given, weight = buffers.constants, buffers.buffer("weight")
    past = (given.taps - 1) * given.dilation
    lane = _Lane(buffers, channel, past, channel, given.channels)

    def advance(token: Scalar, place: Callable[[Scalar], Scalar]) -> Scalar:
        own = buffers.buffer("input")[token * given.channels + channel]
        result = own * weight[channel + (given.taps - 1) * given.channels] + total(
            0,
            given.taps - 1,
            1,
            lambda tap: lane.state[place(tap * given.dilation)] * weight[tap * given.channels + channel],
        )
        with each_of(0, past, 1) as row:
            lane.state[place(row)] = (row < past - 1).select(
                lane.state[place((row + 1).at_most(past - 1))], own
            )
        return activate(result + buffers.buffer("bias")[channel] if buffers.has("bias") else result)

    lane.run(advance)


def scan_column(buffers: Buffers, number: Scalar) -> None:
    given = buffers.constants
    head, rows, width = number // given.value_width, given.key_width, given.value_width
    lane = _Lane(buffers, number, rows, head * (rows * width) + number % width, width)
    query, key, value, decay, beta = map(buffers.buffer, ("query", "key", "value", "decay", "beta"))

    def advance(token: Scalar, place: Callable[[Scalar], Scalar]) -> Scalar:
        own = token * given.heads + head
        keys = (token * given.key_heads + (head + given.group_start) // given.group) * rows

        def decayed(row: Scalar) -> Scalar:
            return lane.state[place(row)] * decay[own * rows + row if given.decay_width > 1 else own]

        added = value[own * width + number % width]
        if given.is_delta:
            added -= total(0, rows, 1, lambda row: decayed(row) * key[keys + row])
        added *= beta[own]

        def update(row: Scalar) -> Scalar:
            lane.state[place(row)] = element = decayed(row) + key[keys + row] * added
            return element * query[keys + row]

        return total(0, rows, 1, update)

    lane.run(advance)
