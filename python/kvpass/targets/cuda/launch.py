"""One way to run a kernel of lib/cuda."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvpass.cache_spec import ceil_div

WARP = 32
MAX_SHARED_BYTES = 99 * 1024  # of a block, on sm_86, sm_89 and sm_120
# An H100's. Grids are sized to fill it, and a smaller card takes them in more waves.
MULTIPROCESSORS = 132

Constants = Mapping[str, float]


@dataclass(frozen=True)
class Extent:
    """The blocks along one axis: `ceil(tokens * times / over) + shared // tokens + fixed`, and at least 1."""

    fixed: int = 0
    times: int = 0
    over: int = 1
    shared: int = 0

    def blocks(self, tokens: int) -> int:
        return max(ceil_div(tokens * self.times, self.over) + self.shared // tokens + self.fixed, 1)

    def as_affine(self) -> str:
        """Of the token count `n`, without the lower bound."""
        shared = f" + {self.shared} floordiv n" if self.shared else ""
        return f"(n * {self.times}) ceildiv {self.over}{shared} + {self.fixed}"


ONE, FOR_EACH_TOKEN = Extent(1), Extent(times=1)


@dataclass(frozen=True)
class Launch:
    function: str  # in the package's PTX
    warps: int
    grid: tuple[Extent, Extent, Extent]
    shared_bytes: int
    constants: Constants  # substituted into the kernel's PTX, as `warps` also is

    @property
    def threads(self) -> int:
        return self.warps * WARP


# The most tokens that each launch is for, in rising order. The last, with None, takes any more.
Launches = list[tuple[int | None, Launch]]
