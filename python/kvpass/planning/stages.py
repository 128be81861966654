"""Which layers go to which device, under --split layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvpass.errors import KVPassError
from kvpass.planning.layer_kinds import RECURRENT, SHARING, LayerKind
from kvpass.planning.shares import Shares, split_by_shares


@dataclass(frozen=True)
class Block:
    """A layer that attends or has state, with any layers after it that do neither."""

    layers: tuple[int, ...]
    has_cache: bool
    has_state: bool
    first_read: int  # the block whose cache it reads; itself, unless it shares one


def read_blocks(kinds: Sequence[LayerKind], order: Sequence[int]) -> tuple[Block, ...]:
    """`order` has the layers as they run. One that shares a cache reads the latest of its own span."""
    blocks: list[Block] = []
    latest: dict[str | None, int] = {}
    leading: tuple[int, ...] = ()
    for index in order:
        kind = kinds[index]
        has_state = kind.uncached == RECURRENT.uncached
        if kind.span or has_state or kind == SHARING:
            latest |= {kind.span: len(blocks), None: len(blocks)} if kind.span else {}
            first_read = latest.get(kind.reads, latest.get(None, 0)) if kind == SHARING else len(blocks)
            blocks.append(Block((*leading, index), bool(kind.span), has_state, first_read))
            leading = ()
        elif blocks:
            blocks[-1] = replace(blocks[-1], layers=(*blocks[-1].layers, index))
        else:
            leading += (index,)
    return tuple(blocks)


def possible_starts(first_read: Sequence[int]) -> list[int]:
    """The blocks with which a device may begin: none from there on reads the cache of an earlier one."""
    starts, earliest = [], len(first_read)
    for block in reversed(range(len(first_read))):
        if (earliest := min(earliest, first_read[block])) == block:
            starts.append(block)
    return starts[::-1]


def place_blocks(first_read: Sequence[int], shares: Shares) -> list[int]:
    """Each block's device. The first device also has the vocabulary, so later ones take the remainder."""
    count, starts = len(first_read), possible_starts(first_read)
    if len(shares) > len(starts):
        raise KVPassError(
            f"cannot split the layers among {len(shares)} devices: each needs one that attends or has state"
            + ", and those that share a cache stay together" * (len(starts) < count)
            + f", so --devices may be at most {len(starts)}; or give another --split"
        )
    wanted = [count - run.stop for run in split_by_shares(count, shares[::-1])][::-1]
    chosen = [0]
    for device in range(1, len(shares)):
        left = [start for start in starts[: len(starts) - len(shares) + device + 1] if start > chosen[-1]]
        chosen.append(min(left, key=lambda start: abs(start - wanted[device])))
    return [sum(start <= block for start in chosen) - 1 for block in range(count)]
