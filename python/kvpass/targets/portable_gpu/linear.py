"""Projections and embeddings. A workgroup takes one panel of 32 columns, for one token or a few.

Four threads read a panel's row, 16 bytes or more each, and the next four the next row, so that loads
coalesce. The threads' partial sums are then reduced in workgroup memory.
"""

from collections.abc import Callable, Sequence

from kvpass.ir.loops.scalars import Scalar, for_loop, for_range, if_then, sum_over
from kvpass.targets.kernels.abi import PANEL, QUANTISED, Element, NormKind
from kvpass.targets.portable_gpu.functions import activate, widen
from kvpass.targets.portable_gpu.quantised import QuantisedMatrix
from kvpass.targets.portable_gpu.workgroup import THREADS, Workgroup

# For several tokens, the threads form teams that take a few each. More would not fit in 16 KiB, which is all
# the workgroup memory that Vulkan promises.
_TEAMS, _TEAM_TOKENS = 4, 3
TILE_TOKENS = _TEAMS * _TEAM_TOKENS
_COLUMNS = 8  # of each thread
_STRIDE = PANEL + 1  # so that the threads' sums fall in different banks


def panels_of(width: int, gated: bool) -> int:
    return -(-width // (PANEL // 2 if gated else PANEL))


def _weights(workgroup: Workgroup, row: Scalar, quarter: Scalar) -> list[Scalar]:
    """A quarter of one of the panels' rows, in the order it is stored in."""
    words, element = workgroup.buffer("weight", "vector<4xi32>"), workgroup.constants.weight_type
    if element == Element.F32:
        return [word.bits_as("f32") for half in (0, 1) for word in words.lanes(row * 8 + quarter * 2 + half)]
    halves = [half for word in words.lanes(row * 4 + quarter) for half in (word & 0xFFFF, word >> 16)]
    return [widen(half, element, workgroup.converts_f16) for half in halves]


def _place_of(column: Scalar, element: Element) -> Scalar:
    """Where in a panel's row a column is stored."""
    return column % (PANEL // 2) * 2 + column // (PANEL // 2) if element == Element.BF16_PAIRS else column


class _Tile:
    """Some consecutive rows of the output. A thread has a part of the depth of each of its team's rows."""

    def __init__(self, workgroup: Workgroup, first: Scalar, end: Scalar, teams: int, team_rows: int) -> None:
        self.workgroup, self.constants, self.first, self.end = workgroup, workgroup.constants, first, end
        self.count, self.members = teams * team_rows, THREADS // teams
        self.member, self.slices = workgroup.thread % self.members, self.members // 4
        self.own = [workgroup.thread // self.members * team_rows + each for each in range(team_rows)]
        self.sums = workgroup.shared("sums", THREADS // 4 * _TEAM_TOKENS * _STRIDE)

    def means(self, terms: list[Callable[[Scalar], Scalar]]) -> list[Scalar]:
        depth, starts = self.constants.depth, [row * self.members for row in self.own]
        for start, term in zip(starts, terms, strict=True):
            self.sums[start + self.member] = sum_over(self.member, depth, self.members, term)
        self.workgroup.barrier()
        means = [
            sum_over(start, start + self.members, 1, self.sums.__getitem__) / float(depth) for start in starts
        ]
        self.workgroup.barrier()
        return means

    def inputs(self, rows_per_input: int) -> list[Callable[[Scalar], Scalar]]:
        """For each of the team's rows, a function that gives its input's elements, normalised."""
        constants = self.constants
        source = self.workgroup.buffer("input")
        norm = getattr(self.constants, "norm", NormKind.NONE)

        def reader(start: Scalar, centre: Scalar | None) -> Callable[[Scalar], Scalar]:
            return lambda at: source[start + at] if centre is None else source[start + at] - centre

        def squared(element: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
            return lambda at: element(at) * element(at)

        def normalised(element: Callable[[Scalar], Scalar], variance: Scalar) -> Callable[[Scalar], Scalar]:
            factor = 1.0 / (variance + constants.epsilon).apply("sqrt")
            weights = self.workgroup.buffer("norm_weights")
            if norm == NormKind.RMS:
                return lambda at: element(at) * factor * weights[at]
            return lambda at: element(at) * factor * weights[at] + weights[at + constants.depth]

        # A short last tile reads its last row again.
        starts = [
            (self.first + row).at_most(self.end - 1) // rows_per_input * constants.depth for row in self.own
        ]
        elements = [reader(start, None) for start in starts]
        if norm == NormKind.LAYER:
            elements = list(map(reader, starts, self.means(elements)))
        if norm == NormKind.NONE:
            return elements
        return list(map(normalised, elements, self.means(list(map(squared, elements)))))

    def project(self, matrix: Scalar | int = 0, rows_per_input: int = 1) -> None:
        depth, quarter, own_slice = self.constants.depth, self.member % 4, self.member // 4
        inputs, panels = self.inputs(rows_per_input), panels_of(self.constants.width, self.constants.gated)
        panel = self.workgroup.x + matrix * panels
        packed = (
            QuantisedMatrix(self.workgroup, matrix, panels)
            if self.constants.weight_type in QUANTISED
            else None
        )

        def added(sums: Sequence[Scalar], column: Scalar, weights: list[Scalar]) -> list[Scalar]:
            products = (x * weight for x in [element(column) for element in inputs] for weight in weights)
            return [each + product for each, product in zip(sums, products, strict=True)]

        def add_row(at: Scalar, *sums: Scalar) -> list[Scalar]:
            return added(sums, at, _weights(self.workgroup, panel * depth + at, quarter))

        def add_line(line: Scalar, *sums: Scalar) -> list[Scalar]:
            assert packed is not None
            words = [
                packed.weights(self.workgroup.x, line, quarter * _COLUMNS + at) for at in range(_COLUMNS)
            ]

            def add_codes(row: Scalar, *sums: Scalar) -> list[Scalar]:
                column = packed.column_at(line * packed.line_rows + row)
                weights = [(column < depth).select(word(row), 0.0) for word in words]
                return added(sums, column.at_most(depth - 1), weights)

            return for_loop(0, packed.line_rows, 1, sums, add_codes)

        count, add = (packed.lines, add_line) if packed else (depth, add_row)
        sums = iter(for_loop(own_slice, count, self.slices, [0.0] * (_COLUMNS * len(inputs)), add))
        for row in self.own:
            for column in range(_COLUMNS):
                at = (row * self.slices + own_slice) * _STRIDE + quarter * _COLUMNS + column
                self.sums[at] = next(sums)
        self.workgroup.barrier()
        self.apply_epilogue(panel)

    def apply_epilogue(self, panel: Scalar) -> None:
        workgroup, constants = self.workgroup, self.constants
        columns = PANEL // 2 if constants.gated else PANEL

        def product(row: Scalar, column: Scalar) -> Scalar:
            start = row * (self.slices * _STRIDE) + _place_of(column, constants.weight_type)
            summed = sum_over(start, start + self.slices * _STRIDE, _STRIDE, self.sums.__getitem__)
            return (
                summed + workgroup.buffer("bias")[panel * PANEL + column] if workgroup.has("bias") else summed
            )

        with for_range(workgroup.thread, self.count * columns, THREADS) as item:
            row, column = item // columns, item % columns
            with if_then((self.first + row < self.end) & (workgroup.x * columns + column < constants.width)):
                value = activate(constants.activation, product(row, column))
                value = value * product(row, column + PANEL // 2) if constants.gated else value
                to = (self.first + row) * constants.width + workgroup.x * columns + column
                workgroup.buffer("out")[to] = (
                    value + workgroup.buffer("residual")[to] if workgroup.has("residual") else value
                )


def linear(workgroup: Workgroup) -> None:
    (tokens,) = workgroup.sizes
    with if_then(tokens.equals(1)):
        _Tile(workgroup, workgroup.y, tokens, 1, 1).project()
    with if_then(tokens > 1):
        _Tile(workgroup, workgroup.y * TILE_TOKENS, tokens, _TEAMS, _TEAM_TOKENS).project()


def expert_linear(workgroup: Workgroup) -> None:
    constants, choice = workgroup.constants, workgroup.z
    row = workgroup.y * constants.choices + choice
    expert = workgroup.load_i64("experts", row) if workgroup.has("experts") else choice
    with if_then(expert < constants.matrices):
        _Tile(workgroup, row, row + 1, 1, 1).project(expert, constants.choices // constants.input_rows)


def embedding(workgroup: Workgroup) -> None:
    constants, token = workgroup.constants, workgroup.y
    own = workgroup.load_i64("ids", token) - constants.first_id
    row, words = own.at_most(constants.rows - 1), workgroup.buffer("weight", "i32")
    if constants.weight_type in QUANTISED:
        table = QuantisedMatrix(workgroup, 0, panels_of(constants.rows, False))
        with for_range(workgroup.thread, constants.groups * constants.group, THREADS) as at:
            value = table.weights(row // PANEL, at // table.line_rows, row % PANEL)(at % table.line_rows)
            with if_then((column := table.column_at(at)) < constants.depth):
                workgroup.buffer("out")[token * constants.depth + column] = (own < constants.rows).select(
                    value, 0.0
                )
        return
    with for_range(workgroup.thread, constants.depth, THREADS) as at:
        line, place = row // PANEL * constants.depth + at, _place_of(row % PANEL, constants.weight_type)
        if constants.weight_type == Element.F32:
            value = words[line * PANEL + place].bits_as("f32")
        else:
            word = words[line * (PANEL // 2) + place // 2]
            value = widen(word >> place % 2 * 16 & 0xFFFF, constants.weight_type, workgroup.converts_f16)
        workgroup.buffer("out")[token * constants.depth + at] = (own < constants.rows).select(value, 0.0)
