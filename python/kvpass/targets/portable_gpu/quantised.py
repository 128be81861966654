"""Reads the quantised panels of lib/kernels.h."""

from collections.abc import Callable

from kvpass.ir.loops.scalars import Scalar
from kvpass.targets.kernels.abi import PANEL, Element
from kvpass.targets.portable_gpu.functions import signed_top, widen
from kvpass.targets.portable_gpu.workgroup import Workgroup

_SCALES_IN_WORD = {Element.F32: 1, Element.E8M0: 4}
_EXPONENT_BITS = {Element.FP8: 4, Element.FP4: 2}


class QuantisedMatrix:
    """Sizes and offsets count 32-bit words. A line is the PANEL words that hold a few rows of a panel."""

    def __init__(self, workgroup: Workgroup, number: Scalar | int, panels: int) -> None:
        self._words, self._converts_f16 = workgroup.buffer("weight", "i32"), workgroup.converts_f16
        self._constants = constants = workgroup.constants
        self._bits = 4 if constants.weight_type in (Element.INT4, Element.FP4) else 8
        self.line_rows = 32 // self._bits
        self._group_lines = constants.group // self.line_rows
        self.lines = constants.groups * self._group_lines
        self._zeros_at = PANEL // _SCALES_IN_WORD.get(constants.scale_type, 2)
        self._codes_at = self._zeros_at + constants.has_zeros * PANEL // 4
        self._group_size = self._codes_at + self._group_lines * PANEL
        self._order_size = constants.has_order * constants.groups * constants.group
        self._start = number * (self._order_size + panels * constants.groups * self._group_size)

    def column_at(self, row: Scalar) -> Scalar:
        """The input column that a row is multiplied by; at least `depth` for padding."""
        return self._words[row + self._start] if self._constants.has_order else row

    def weights(self, panel: Scalar, line: Scalar, column: Scalar) -> Callable[[Scalar], Scalar]:
        """Loads one word of a line, and gives its weights by their row in the line."""
        constants, words, bits = self._constants, self._words, self._bits
        start = (
            (panel * constants.groups + line // self._group_lines) * self._group_size
            + self._order_size
            + self._start
        )
        word = words[start + self._codes_at + line % self._group_lines * PANEL + column]
        if constants.scale_type == Element.F32:
            scale = words[start + column].bits_as("f32")
        elif constants.scale_type == Element.E8M0:
            scale = ((words[start + column // 4] >> column % 4 * 8 & 0xFF) << 23).bits_as("f32")
        else:
            scale = widen(
                words[start + column // 2] >> column % 2 * 16 & 0xFFFF,
                constants.scale_type,
                self._converts_f16,
            )
        if constants.has_zeros:
            zero = signed_top(
                words[start + self._zeros_at + column // 4] << 24 - column % 4 * 8, 8
            ) * 2.0 ** (bits - 8)

        def weight(row: Scalar) -> Scalar:
            top = word << (32 - bits) - (row % 2 * 16 + row // 2 * bits)
            exponent_bits = _EXPONENT_BITS.get(constants.weight_type)
            code = _small_float(top, bits, exponent_bits) if exponent_bits else signed_top(top, bits)
            return (code - zero if constants.has_zeros else code) * scale

        return weight


def _small_float(top: Scalar, bits: int, exponent_bits: int) -> Scalar:
    """Decodes the FP8 or FP4 in a word's top bits. For a subnormal, the second form is the smaller."""
    bias, magnitude = 2 ** (exponent_bits - 1) - 1, top & (2 ** (bits - 1) - 1) << 32 - bits
    normal = ((magnitude >> 8 - exponent_bits) + ((127 - bias) << 23)).bits_as("f32")
    return (normal.at_most(normal * 2.0 - 2.0 ** (1 - bias)).bits_as("i32") | top & 0x80000000).bits_as("f32")
