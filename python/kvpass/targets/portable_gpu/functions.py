"""Conversions of 16-bit floats, which are stored as integers, and the activation functions."""

from iree.compiler.dialects import arith

from kvpass.ir.loops.scalars import Scalar
from kvpass.targets.kernels.abi import Activation, Element

_REBIAS = (127 - 15) << 23


def widen(bits: Scalar, element: Element, converts_f16: bool) -> Scalar:
    """Converts the f16 or bf16 in an i32's low half to f32. The high half must be zero."""
    if element != Element.F16:
        return (bits << 16).bits_as("f32")
    if converts_f16:
        return bits.cast(arith.trunci, "i16").bits_as("f16").cast(arith.extf, "f32")
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + (magnitude < 0x7C00).select(_REBIAS, 2 * _REBIAS)
    subnormal = (magnitude.to_float() * 2.0**-24).bits_as("i32")
    return ((magnitude < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).bits_as("f32")


def signed_top(word: Scalar, bits: int) -> Scalar:
    """An i32's highest bits, read as a signed number, in f32."""
    return ((word + 2**31) >> 32 - bits).to_float() - 2.0 ** (bits - 1)


def narrow(value: Scalar, element: Element, converts_f16: bool) -> Scalar:
    """Converts to the bits of an f16 or bf16, rounding to the nearest, and ties to even."""
    if element == Element.F16 and converts_f16:
        return value.cast(arith.truncf, "f16").bits_as("i16")
    bits = value.bits_as("i32")
    magnitude = bits & 0x7FFFFFFF
    if element == Element.F16:
        normal = ((magnitude - _REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13).at_most(0x7C00)
        # The ulp of 0.5 in f32 is the smallest subnormal f16, so adding 0.5 does the rounding.
        subnormal = (magnitude.bits_as("f32") + 0.5).bits_as("i32") & 0x7FF
        rounded = (magnitude < (127 - 14) << 23).select(subnormal, normal) | bits >> 16 & 0x8000
    else:
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return (magnitude > 0x7F800000).select(0x7FFF, rounded).cast(arith.trunci, "i16")


def sigmoid(x: Scalar) -> Scalar:
    small = (0.0 - x.apply("absf")).apply("exp")
    return (x < 0.0).select(small, 1.0) / (small + 1.0)


def tanh(x: Scalar) -> Scalar:
    """Near 0 the closed form cancels, and a soft cap would multiply that error."""
    square = x * x
    series = x * (1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return (square < 0.0625).select(series, sigmoid(x * 2.0) * 2.0 - 1.0)


def activate(activation: Activation, x: Scalar) -> Scalar:
    match activation:
        case Activation.SILU:
            return x * sigmoid(x)
        case Activation.GELU:
            return x * 0.5 * ((x * 0.5**0.5).apply("erf") + 1.0)
        case Activation.GELU_TANH:
            return x * sigmoid((x + x * x * x * 0.044715) * 1.59576912)
        case Activation.RELU:
            return (x < 0.0).select(0.0, x)
    return x
