"""Reads the quantised panels of lib/kernels.h."""

from collections.abc import Callable

from kvpass.ir.loops.scalars import Scalar
from kvpass.targets.kernels.abi import PANEL, Element
from kvpass.targets.portable_gpu.functions import signed_top, widen
from kvpass.targets.portable_gpu.workgroup import Workgroup

_SCALES_IN_WORD = {Element.F32: 1, Element.E8M0: 4}
_EXPONENT_BITS = {Element.FP8: 4, Element.FP4: 2}


class QuantisedMatrix:
    """Sizes and places count 32-bit words. A line is the PANEL words that hold a few rows of a panel."""

    def __init__(self, group: Workgroup, number: Scalar | int, panels: int) -> None:
        self._words, self._converts_f16 = group.buffer("weight", "i32"), group.converts_f16
        self._given = given = group.constants
        self._bits = 4 if given.weight_type in (Element.INT4, Element.FP4) else 8
        self.line_rows = 32 // self._bits
        self._group_lines = given.group // self.line_rows
        self.lines = given.groups * self._group_lines
        self._zeros_at = PANEL // _SCALES_IN_WORD.get(given.scale_type, 2)
        self._codes_at = self._zeros_at + given.has_zeros * PANEL // 4
        self._group_size = self._codes_at + self._group_lines * PANEL
        self._order_size = given.has_order * given.groups * given.group
        self._start = number * (self._order_size + panels * given.groups * self._group_size)

    def column_at(self, row: Scalar) -> Scalar:
        """The input's column that a row meets; at least `depth` for padding."""
        return self._words[row + self._start] if self._given.has_order else row

    def weights(self, panel: Scalar, line: Scalar, column: Scalar) -> Callable[[Scalar], Scalar]:
        """Loads one word of a line, and gives its weights by their row in the line."""
        given, words, bits = self._given, self._words, self._bits
        group = (
            (panel * given.groups + line // self._group_lines) * self._group_size
            + self._order_size
            + self._start
        )
        word = words[group + self._codes_at + line % self._group_lines * PANEL + column]
        if given.scale_type == Element.F32:
            scale = words[group + column].bits_as("f32")
        elif given.scale_type == Element.E8M0:
            scale = ((words[group + column // 4] >> column % 4 * 8 & 0xFF) << 23).bits_as("f32")
        else:
            scale = widen(
                words[group + column // 2] >> column % 2 * 16 & 0xFFFF, given.scale_type, self._converts_f16
            )
        if given.has_zeros:
            zero = signed_top(
                words[group + self._zeros_at + column // 4] << 24 - column % 4 * 8, 8
            ) * 2.0 ** (bits - 8)

        def weight(row: Scalar) -> Scalar:
            top = word << (32 - bits) - (row % 2 * 16 + row // 2 * bits)
            exponent_bits = _EXPONENT_BITS.get(given.weight_type)
            code = _small_float(top, bits, exponent_bits) if exponent_bits else signed_top(top, bits)
            return (code - zero if given.has_zeros else code) * scale

        return weight


def _small_float(top: Scalar, bits: int, exponent_bits: int) -> Scalar:
    """From a word's top bits. With an exponent of 0 there is no leading 1, and the second form is less."""
    bias, magnitude = 2 ** (exponent_bits - 1) - 1, top & (2 ** (bits - 1) - 1) << 32 - bits
    normal = ((magnitude >> 8 - exponent_bits) + ((127 - bias) << 23)).bits_as("f32")
    return (normal.at_most(normal * 2.0 - 2.0 ** (1 - bias)).bits_as("i32") | top & 0x80000000).bits_as("f32")
