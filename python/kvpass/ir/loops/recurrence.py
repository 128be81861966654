"""The recurrent ops, for one lane: a convolution's channel, or one column of a scan's head.

A lane takes a call's tokens in order, and depends on no other lane. lib/kernels.h says where the state is.
"""

from collections.abc import Callable, Mapping

from kvpass.cache_spec import STATE_ENTRIES
from kvpass.ir.loops.buffers import Buffers
from kvpass.ir.loops.scalars import Scalar, for_loop, for_range, if_then, sum_over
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
        """`advance` takes a token and a map from row to offset, updates the state, and returns the output."""
        buffers, constants, table = self._buffers, self._buffers.constants, self._table
        with for_range(0, buffers.sizes[0], 1) as token:
            slot, index = buffers.load_i64("slots", token), buffers.load_i64("indices", token)
            is_inside = (slot < table[SLOTS]) & (index < table[CONTEXT])
            entries = (is_inside.select(slot, 0) * constants.pools + constants.pool) * table[STRIDE]
            entries += PAGE_COUNTS + constants.pools
            page, out = table[entries], token * self._lanes + self._number
            buffers.buffer("out")[out] = 0.0
            with if_then(is_inside & (page < self._pages)):
                source = self._snapshot(entries, index)
                with if_then(index.equals(0) | (source < self._pages)):
                    self._copy(source.at_most(self._pages - 1), page, index.equals(0))
                buffers.buffer("out")[out] = advance(token, lambda row: self._offset(page, row))
                with if_then((kept := self._snapshot(entries, index + 1)) < self._pages):
                    self._copy(page, kept, index.equals(_NO_PAGE))

    def _offset(self, page: Scalar, row: Scalar) -> Scalar:
        return page * (self._rows * self._lanes) + self._first + row * self._step

    def _snapshot(self, entries: Scalar, length: Scalar) -> Scalar:
        def find(at: Scalar, page: Scalar) -> list[Scalar]:
            return [self._table[entries + at].equals(length).select(self._table[entries + at + 1], page)]

        return for_loop(1, STATE_ENTRIES, 2, [_NO_PAGE], find)[0]

    def _copy(self, source: Scalar, destination: Scalar, clears: Scalar) -> None:
        with for_range(0, self._rows, 1) as row:
            self.state[self._offset(destination, row)] = clears.select(
                0.0, self.state[self._offset(source, row)]
            )


def convolve_channel(
    buffers: Buffers, channel: Scalar, activate: Callable[[Scalar], Scalar] = lambda x: x
) -> None:
    constants, weight = buffers.constants, buffers.buffer("weight")
    past = (constants.taps - 1) * constants.dilation
    lane = _Lane(buffers, channel, past, channel, constants.channels)

    def advance(token: Scalar, offset: Callable[[Scalar], Scalar]) -> Scalar:
        own = buffers.buffer("input")[token * constants.channels + channel]
        result = own * weight[channel + (constants.taps - 1) * constants.channels] + sum_over(
            0,
            constants.taps - 1,
            1,
            lambda tap: (
                lane.state[offset(tap * constants.dilation)] * weight[tap * constants.channels + channel]
            ),
        )
        with for_range(0, past, 1) as row:
            lane.state[offset(row)] = (row < past - 1).select(
                lane.state[offset((row + 1).at_most(past - 1))], own
            )
        return activate(result + buffers.buffer("bias")[channel] if buffers.has("bias") else result)

    lane.run(advance)


def scan_column(buffers: Buffers, number: Scalar) -> None:
    constants = buffers.constants
    head, rows, width = number // constants.value_width, constants.key_width, constants.value_width
    lane = _Lane(buffers, number, rows, head * (rows * width) + number % width, width)
    query, key, value, decay, beta = map(buffers.buffer, ("query", "key", "value", "decay", "beta"))

    def advance(token: Scalar, offset: Callable[[Scalar], Scalar]) -> Scalar:
        own = token * constants.heads + head
        keys = (token * constants.key_heads + (head + constants.group_start) // constants.group) * rows

        def decayed(row: Scalar) -> Scalar:
            return lane.state[offset(row)] * decay[own * rows + row if constants.decay_width > 1 else own]

        added = value[own * width + number % width]
        if constants.is_delta:
            added -= sum_over(0, rows, 1, lambda row: decayed(row) * key[keys + row])
        added *= beta[own]

        def update(row: Scalar) -> Scalar:
            lane.state[offset(row)] = element = decayed(row) + key[keys + row] * added
            return element * query[keys + row]

        return sum_over(0, rows, 1, update)

    lane.run(advance)
