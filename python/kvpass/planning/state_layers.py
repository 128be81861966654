"""Reads the sizes of a recurrent layer: a short convolution, and perhaps a scan of its result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvpass.planning import aliases
from kvpass.planning.limits import MAX_WIDTH
from kvpass.planning.settings import Settings
from kvpass.planning.shares import Shares, split_by_shares

_TAPS = "linear_conv_kernel_dim short_conv_kernel_size mamba_d_conv conv_kernel conv_L_cache"


@dataclass(frozen=True)
class StateLayer:
    """A layer without a scan counts as one whose heads are single channels, with keys of no width."""

    taps: int
    heads: int
    key_heads: int = 1
    key_width: int = 0
    value_width: int = 1
    convolves_keys: bool = False  # and queries; the values always pass the convolution

    def heads_held(self, shares: Shares) -> list[tuple[int, int]]:
        """The heads, and the key heads, that each device has."""
        group = self.heads // self.key_heads
        return [
            (len(run), run[-1] // group - run[0] // group + 1) if run else (0, 0)
            for run in split_by_shares(self.heads, shares)
        ]

    def channels(self, heads: int, key_heads: int) -> int:
        return heads * self.value_width + 2 * key_heads * self.key_width * self.convolves_keys

    def elements(self, heads: int, key_heads: int) -> int:
        return heads * self.key_width * self.value_width + (self.taps - 1) * self.channels(heads, key_heads)


def state_bytes(layers: Sequence[StateLayer], shares: Shares) -> tuple[int, ...]:
    """Of one sequence, on each device."""
    counted = Counter(layers).items()
    by_layer = (
        [4 * copies * layer.elements(*each) for each in layer.heads_held(shares)] for layer, copies in counted
    )
    return tuple(map(sum, zip(*by_layer, strict=True)))


def read_state_layer(settings: Settings) -> StateLayer | None:
    """None if the config's keys are not ones that we know."""

    def number(keys: str) -> int:
        found = settings.find(*keys.split())
        return found.count(MAX_WIDTH) if found and found.value != "auto" else 0

    def scanned(heads: int, key_heads: int, key_width: int, value_width: int) -> StateLayer | None:
        is_whole = key_width and value_width and heads % key_heads == 0
        return StateLayer(taps, heads, key_heads, key_width, value_width, True) if is_whole else None

    taps, hidden = number(_TAPS), number(" ".join(aliases.HIDDEN_WIDTH))
    if not taps:
        return None
    if heads := number("linear_num_value_heads"):  # the gated delta rule
        widths = number("linear_key_head_dim"), number("linear_value_head_dim")
        return scanned(heads, number("linear_num_key_heads") or heads, *widths)
    if number("linear_head_dim short_conv_kernel_size"):  # Kimi's delta attention
        heads, width = number("linear_num_heads num_attention_heads"), number("linear_head_dim head_dim")
        return scanned(heads, heads, width, width) if heads else None
    inner, rows = (
        number("mamba_d_ssm") or number("mamba_expand") * hidden,
        number("mamba_d_state ssm_state_size"),
    )
    if settings.find("mamba_dt_rank"):  # Mamba 1
        return StateLayer(taps, inner, key_width=rows) if inner else None
    if heads := number("mamba_n_heads mamba_num_heads n_mamba_heads"):
        groups, width = number("mamba_n_groups mamba_ngroups n_groups"), number("mamba_d_head mamba_head_dim")
        return scanned(heads, groups or 1, rows, width or inner // heads)
    return StateLayer(taps, hidden) if hidden and number("conv_L_cache") else None
