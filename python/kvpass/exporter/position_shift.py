"""Finds out whether a model sees only the distances between positions, as it does with RoPE."""

import math
from collections.abc import Callable, Iterable

import torch
from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, Attention, decoder_function
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.evaluate import evaluate
from kvpass.ir.experts import is_head_projection
from kvpass.ir.graph import LIST, name_of, ops_in, tensor_operands
from kvpass.ir.index_maps import MOVES
from kvpass.ir.parameters import is_constant
from kvpass.ir.recurrent import recurrent_ops
from kvpass.ir.signature import find_argument
from kvpass.ir.tensors import DYNAMIC, shape_of
from kvpass.passes.analysis.lengths import is_size, known_at

# An f32 angle is off by up to 0.008 there, as it is at the end of any model's context of that length.
_LARGEST_SHIFT = 2**17
_PROBES = (1, 0, 7, 1000, 10_007, _LARGEST_SHIFT - 1)
_ANGLE_TOLERANCE = 0.05
_WAVES = ("aten.sin", "aten.cos")
_OF_ROTATIONS = (
    LIST,
    *(
        f"aten.{name}"
        for name in ("cat", "neg", "add.Tensor", "sub.Tensor", "mul.Tensor", "mul.Scalar", "div.Scalar")
    ),
)


def _reached(function: ir.Operation, sources: Iterable[ir.Value], *ends: str) -> list[ir.Operation]:
    """The operations that depend on `sources`, up to and including those named in `ends`."""
    values, reached = set(sources), []
    for op in ops_in(function):
        if not is_size(op) and not values.isdisjoint(op.operands):
            reached.append(op)
            values.update(() if name_of(op) in ends else op.results)
    return reached


def _keeps_turns(op: ir.Operation) -> bool:
    """Whether an op can be part of a rotation. A weight for each column, as in a later norm, cannot."""
    # A latent's projection by head takes only the part of the query that is not turned.
    if name_of(op) in (ATTENTION, *MOVES) or is_head_projection(op):
        return True
    weighted = any(is_constant(each) and max(shape_of(each), default=1) > 1 for each in tensor_operands(op))
    return name_of(op) in _OF_ROTATIONS and not weighted


def _is_proportional(angle: ir.Value, known: dict, read_parameter: Callable[[str], torch.Tensor]) -> bool:
    try:
        angles = evaluate(angle, known, read_parameter).double().movedim(shape_of(angle).index(DYNAMIC), -1)
    except RefusalError:
        return False
    error = angles - angles[..., :1] * torch.tensor(_PROBES)
    return bool((((error + math.pi) % math.tau - math.pi).abs() < _ANGLE_TOLERANCE).all())


def largest_shift(module: ir.Operation, read_parameter: Callable[[str], torch.Tensor]) -> int:
    """How much may be added to all of a sequence's positions without changing its logits.

    That is 0 unless positions become only proportional angles, whose sines and cosines reach only queries
    and keys, and both alike.
    """
    if recurrent_ops(module):  # a state cannot forget the tokens that a shift would be for
        return 0
    function = decoder_function(module)
    positions = find_argument(function, "positions")
    before = _reached(function, [positions], ATTENTION, *_WAVES)
    waves = [op for op in before if name_of(op) in _WAVES]
    after = _reached(function, [op.result for op in waves], ATTENTION)
    if any(name_of(op) in (ATTENTION, "func.return") for op in before) or not all(map(_keeps_turns, after)):
        return 0
    turned = {result for op in after if name_of(op) != ATTENTION for result in op.results}
    for attention in (Attention.read(op) for op in after if name_of(op) == ATTENTION):
        if not {attention.query, attention.key} <= turned or (
            attention.value in turned and not attention.latent
        ):
            return 0
    known = known_at(function, len(_PROBES)) | {positions: torch.tensor([_PROBES])}
    is_relative = all(_is_proportional(op.operands[0], known, read_parameter) for op in waves)
    return _LARGEST_SHIFT if is_relative else 0
