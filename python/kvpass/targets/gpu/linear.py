"""Projections and embeddings. A workgroup takes one panel of 32 columns, for one token or a few.

Four threads read a panel's row, 16 bytes or more each, and 32 such fours take the rows in turn. So the
weights are read as one stream, and the sums meet in workgroup memory.
"""

from collections.abc import Callable, Sequence

from kvpass.targets.gpu.functions import activate, widen
from kvpass.targets.gpu.scalars import Scalar, each_of, fold, only_if, total
from kvpass.targets.gpu.workgroup import THREADS, Workgroup
from kvpass.targets.kernels.abi import PANEL, Element, NormKind

TILE_TOKENS = 8
_COLUMNS = 8  # of each thread
_SLICES = THREADS * _COLUMNS // PANEL
_STRIDE = PANEL + 1  # so that the threads' sums fall in different banks


def panels_of(width: int, gated: bool) -> int:
    return -(-width // (PANEL // 2 if gated else PANEL))


def _weights(group: Workgroup, row: Scalar, quarter: Scalar) -> list[Scalar]:
    """A quarter of one of the panels' rows, in the order it is stored in."""
    words, element = group.buffer("weight", "vector<4xi32>"), group.constants.weight_type
    if element == Element.F32:
        return [word.bits_as("f32") for half in (0, 1) for word in words.lanes(row * 8 + quarter * 2 + half)]
    halves = [half for word in words.lanes(row * 4 + quarter) for half in (word & 0xFFFF, word >> 16)]
    return [widen(half, element, group.converts_f16) for half in halves]


def _place_of(column: Scalar, element: Element) -> Scalar:
    """Where in a panel's row a column is stored."""
    return column % (PANEL // 2) * 2 + column // (PANEL // 2) if element == Element.BF16_PAIRS else column


def _input_row(group: Workgroup, row: Scalar) -> Callable[[Scalar], Scalar]:
    """Gives the elements of one row, normalised."""
    given, source = group.constants, group.buffer("input")
    start, norm = row * given.depth, getattr(given, "norm", NormKind.NONE)
    if norm == NormKind.NONE:
        return lambda at: source[start + at]

    def mean(term: Callable[[Scalar], Scalar]) -> Scalar:
        own = total(group.thread, given.depth, THREADS, lambda at: term(source[start + at]))
        return group.reduce(own) / float(given.depth)

    weights, centre = group.buffer("norm_weights"), mean(lambda x: x) if norm == NormKind.LAYER else 0.0
    factor = 1.0 / (mean(lambda x: (x - centre) * (x - centre)) + given.epsilon).apply("sqrt")
    if norm == NormKind.RMS:
        return lambda at: source[start + at] * factor * weights[at]
    return lambda at: (source[start + at] - centre) * factor * weights[at] + weights[at + given.depth]


def _finish(group: Workgroup, panel: Scalar, row: Scalar) -> None:
    """Adds up one row's sums for this thread's column, and stores the result."""
    given, sums, thread = group.constants, group.shared("sums", _SLICES * _STRIDE), group.thread
    columns = PANEL // 2 if given.gated else PANEL

    def product(column: Scalar) -> Scalar:
        place = _place_of(column, given.weight_type)
        summed = total(0, _SLICES, 1, lambda each: sums[each * _STRIDE + place])
        return summed + group.buffer("bias")[panel * PANEL + column] if given.has_bias else summed

    column = group.x * columns + thread
    with only_if((thread < columns) & (column < given.width)):
        value, to = activate(given.activation, product(thread)), row * given.width + column
        value = value * product(thread + PANEL // 2) if given.gated else value
        group.buffer("out")[to] = value + group.buffer("residual")[to] if group.has("residual") else value


def _project(group: Workgroup, panel: Scalar, rows: Sequence[tuple[Scalar, Scalar]]) -> None:
    """`rows` pairs each input row with its output row."""
    depth, quarter, own_slice = group.constants.depth, group.thread % 4, group.thread // 4
    inputs = [_input_row(group, source) for source, _ in rows]

    def accumulate(at: Scalar, *sums: Scalar) -> list[Scalar]:
        weights = _weights(group, panel * depth + at, quarter)
        products = (x * weight for x in [element(at) for element in inputs] for weight in weights)
        return [each + product for each, product in zip(sums, products, strict=True)]

    sums = fold(own_slice, depth, _SLICES, [0.0] * (_COLUMNS * len(rows)), accumulate)
    for number, (_, row) in enumerate(rows):
        for column, each in enumerate(sums[number * _COLUMNS : (number + 1) * _COLUMNS]):
            group.shared("sums", _SLICES * _STRIDE)[own_slice * _STRIDE + quarter * _COLUMNS + column] = each
        group.barrier()
        _finish(group, panel, row)
        group.barrier()


def linear(group: Workgroup) -> None:
    (tokens,) = group.sizes
    with only_if(tokens.equals(1)):
        _project(group, group.x, [(group.y, group.y)])
    with only_if(tokens > 1):
        # A short last tile computes its last token again.
        rows = [(group.y * TILE_TOKENS + each).at_most(tokens - 1) for each in range(TILE_TOKENS)]
        _project(group, group.x, [(row, row) for row in rows])


def expert_linear(group: Workgroup) -> None:
    given, row = group.constants, group.y
    expert = group.listed("experts", row) if given.has_experts else row % given.choices
    with only_if(expert < given.matrices):
        panel = expert * panels_of(given.width, given.gated) + group.x
        _project(group, panel, [(row // given.choices if given.input_rows == 1 else row, row)])


def embedding(group: Workgroup) -> None:
    given, token = group.constants, group.y
    own = group.listed("ids", token) - given.first_id
    row, words = own.at_most(given.rows - 1), group.buffer("weight", "i32")
    with each_of(group.thread, given.depth, THREADS) as at:
        place = (row // PANEL * given.depth + at) * PANEL + _place_of(row % PANEL, given.weight_type)
        if given.weight_type == Element.F32:
            value = words[place].bits_as("f32")
        else:
            value = widen(words[place // 2] >> place % 2 * 16 & 0xFFFF, given.weight_type, group.converts_f16)
        group.buffer("out")[token * given.depth + at] = (own < given.rows).select(value, 0.0)
