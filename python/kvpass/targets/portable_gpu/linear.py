"""Projections and embeddings. A workgroup takes one panel of 32 columns, for one token or a few.

Four threads read a panel's row, 16 bytes or more each, and further fours take the next rows, so the weights
are read as one stream. The threads' sums then meet in workgroup memory.
"""

from collections.abc import Callable, Sequence

from kvpass.ir.loops.scalars import Scalar, each_of, fold, only_if, total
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


class _Tile:
    """Some consecutive rows of the output. A thread has a part of the depth of each of its team's rows."""

    def __init__(self, group: Workgroup, first: Scalar, end: Scalar, teams: int, team_rows: int) -> None:
        self.group, self.given, self.first, self.end = group, group.constants, first, end
        self.count, self.members = teams * team_rows, THREADS // teams
        self.member, self.slices = group.thread % self.members, self.members // 4
        self.own = [group.thread // self.members * team_rows + each for each in range(team_rows)]
        self.sums = group.shared("sums", THREADS // 4 * _TEAM_TOKENS * _STRIDE)

    def means(self, terms: list[Callable[[Scalar], Scalar]]) -> list[Scalar]:
        depth, starts = self.given.depth, [row * self.members for row in self.own]
        for start, term in zip(starts, terms, strict=True):
            self.sums[start + self.member] = total(self.member, depth, self.members, term)
        self.group.barrier()
        means = [
            total(start, start + self.members, 1, self.sums.__getitem__) / float(depth) for start in starts
        ]
        self.group.barrier()
        return means

    def inputs(self, rows_per_input: int) -> list[Callable[[Scalar], Scalar]]:
        """For each of the team's rows, a function that gives its input's elements, normalised."""
        given, source, norm = (
            self.given,
            self.group.buffer("input"),
            getattr(self.given, "norm", NormKind.NONE),
        )

        def reader(start: Scalar, centre: Scalar | None) -> Callable[[Scalar], Scalar]:
            return lambda at: source[start + at] if centre is None else source[start + at] - centre

        def squared(element: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
            return lambda at: element(at) * element(at)

        def normalised(element: Callable[[Scalar], Scalar], variance: Scalar) -> Callable[[Scalar], Scalar]:
            factor, weights = (
                1.0 / (variance + given.epsilon).apply("sqrt"),
                self.group.buffer("norm_weights"),
            )
            if norm == NormKind.RMS:
                return lambda at: element(at) * factor * weights[at]
            return lambda at: element(at) * factor * weights[at] + weights[at + given.depth]

        # A short last tile reads its last row again.
        starts = [
            (self.first + row).at_most(self.end - 1) // rows_per_input * given.depth for row in self.own
        ]
        elements = [reader(start, None) for start in starts]
        if norm == NormKind.LAYER:
            elements = list(map(reader, starts, self.means(elements)))
        if norm == NormKind.NONE:
            return elements
        return list(map(normalised, elements, self.means(list(map(squared, elements)))))

    def project(self, matrix: Scalar | int = 0, rows_per_input: int = 1) -> None:
        depth, quarter, own_slice = self.given.depth, self.member % 4, self.member // 4
        inputs, panels = self.inputs(rows_per_input), panels_of(self.given.width, self.given.gated)
        panel = self.group.x + matrix * panels
        packed = QuantisedMatrix(self.group, matrix, panels) if self.given.weight_type in QUANTISED else None

        def added(sums: Sequence[Scalar], column: Scalar, weights: list[Scalar]) -> list[Scalar]:
            products = (x * weight for x in [element(column) for element in inputs] for weight in weights)
            return [each + product for each, product in zip(sums, products, strict=True)]

        def add_row(at: Scalar, *sums: Scalar) -> list[Scalar]:
            return added(sums, at, _weights(self.group, panel * depth + at, quarter))

        def add_line(line: Scalar, *sums: Scalar) -> list[Scalar]:
            assert packed is not None
            words = [packed.weights(self.group.x, line, quarter * _COLUMNS + at) for at in range(_COLUMNS)]

            def add_codes(row: Scalar, *sums: Scalar) -> list[Scalar]:
                column = packed.column_at(line * packed.line_rows + row)
                weights = [(column < depth).select(word(row), 0.0) for word in words]
                return added(sums, column.at_most(depth - 1), weights)

            return fold(0, packed.line_rows, 1, sums, add_codes)

        count, add = (packed.lines, add_line) if packed else (depth, add_row)
        sums = iter(fold(own_slice, count, self.slices, [0.0] * (_COLUMNS * len(inputs)), add))
        for row in self.own:
            for column in range(_COLUMNS):
                self.sums[(row * self.slices + own_slice) * _STRIDE + quarter * _COLUMNS + column] = next(
                    sums
                )
        self.group.barrier()
        self.finish(panel)

    def finish(self, panel: Scalar) -> None:
        group, given = self.group, self.given
        columns = PANEL // 2 if given.gated else PANEL

        def product(row: Scalar, column: Scalar) -> Scalar:
            start = row * (self.slices * _STRIDE) + _place_of(column, given.weight_type)
            summed = total(start, start + self.slices * _STRIDE, _STRIDE, self.sums.__getitem__)
            return summed + group.buffer("bias")[panel * PANEL + column] if group.has("bias") else summed

        with each_of(group.thread, self.count * columns, THREADS) as item:
            row, column = item // columns, item % columns
            with only_if((self.first + row < self.end) & (group.x * columns + column < given.width)):
                value = activate(given.activation, product(row, column))
                value = value * product(row, column + PANEL // 2) if given.gated else value
                to = (self.first + row) * given.width + group.x * columns + column
                group.buffer("out")[to] = (
                    value + group.buffer("residual")[to] if group.has("residual") else value
                )


def linear(group: Workgroup) -> None:
    (tokens,) = group.sizes
    with only_if(tokens.equals(1)):
        _Tile(group, group.y, tokens, 1, 1).project()
    with only_if(tokens > 1):
        _Tile(group, group.y * TILE_TOKENS, tokens, _TEAMS, _TEAM_TOKENS).project()


def expert_linear(group: Workgroup) -> None:
    given, choice = group.constants, group.z
    row = group.y * given.choices + choice
    expert = group.listed("experts", row) if group.has("experts") else choice
    with only_if(expert < given.matrices):
        _Tile(group, row, row + 1, 1, 1).project(expert, given.choices // given.input_rows)


def embedding(group: Workgroup) -> None:
    given, token = group.constants, group.y
    own = group.listed("ids", token) - given.first_id
    row, words = own.at_most(given.rows - 1), group.buffer("weight", "i32")
    if given.weight_type in QUANTISED:
        table = QuantisedMatrix(group, 0, panels_of(given.rows, False))
        with each_of(group.thread, given.groups * given.group, THREADS) as at:
            value = table.weights(row // PANEL, at // table.line_rows, row % PANEL)(at % table.line_rows)
            with only_if((column := table.column_at(at)) < given.depth):
                group.buffer("out")[token * given.depth + column] = (own < given.rows).select(value, 0.0)
        return
    with each_of(group.thread, given.depth, THREADS) as at:
        line, place = row // PANEL * given.depth + at, _place_of(row % PANEL, given.weight_type)
        if given.weight_type == Element.F32:
            value = words[line * PANEL + place].bits_as("f32")
        else:
            word = words[line * (PANEL // 2) + place // 2]
            value = widen(word >> place % 2 * 16 & 0xFFFF, given.weight_type, group.converts_f16)
        group.buffer("out")[token * given.depth + at] = (own < given.rows).select(value, 0.0)
