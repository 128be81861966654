"""What the user asks of a plan: the PLACEMENT flags, checked."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from kvpass.cache_types import AUTO, STORAGE, narrowest_type
from kvpass.errors import KVPassError
from kvpass.planning.heads import SPLITS
from kvpass.planning.limits import MAX_CONTEXT, MAX_DEVICES, MAX_HEADS, MAX_SEQUENCES, MAX_SHARE
from kvpass.planning.shares import Shares, format_shares, lowest_terms

__all__ = ["KV_DTYPES", "SPLITS", "Placement"]

KV_DTYPES = (AUTO, *STORAGE)


@dataclass(frozen=True)
class Placement:
    devices: int = 1
    split: str = "heads"
    kv_repeat: int = 1
    context: int | None = None  # None leaves it to the model
    max_sequences: int = 1
    kv_dtype: str = AUTO
    shares: Shares | None = None  # in lowest terms; None if they are equal

    def __post_init__(self) -> None:
        _check_count("--devices", self.devices, MAX_DEVICES)
        check_choice("--split", self.split, SPLITS)
        _check_count("--kv-repeat", self.kv_repeat, MAX_HEADS)
        if self.context is not None:
            _check_count("--context", self.context, MAX_CONTEXT)
        _check_count("--max-sequences", self.max_sequences, MAX_SEQUENCES)
        check_choice("--kv-dtype", self.kv_dtype, KV_DTYPES)

    def on_devices(self, devices: int | None, shares: str | Sequence[int] | None = None) -> "Placement":
        """As --devices and --shares give them. Either is enough."""
        if shares is None:
            return replace(self, devices=1 if devices is None else devices, shares=None)
        given = _read_shares(shares)
        if devices is not None and devices != len(given):
            raise KVPassError(
                f"--shares {format_shares(given):.60} is for --devices {len(given)}, not {devices!r}"
            )
        placement = replace(self, devices=len(given) if devices is None else devices)
        return replace(placement, shares=given if max(given) > 1 else None)

    @property
    def device_shares(self) -> Shares:
        return self.shares or (1,) * self.devices

    @property
    def shares_flag(self) -> str | None:
        return format_shares(self.shares) if self.shares else None

    def as_flags(self) -> list[str]:
        """Those that differ from the defaults."""
        values = asdict(self) | {"shares": self.shares_flag} | ({"devices": 1} if self.shares else {})
        changed = {name: value for name, value in values.items() if value != getattr(Placement, name)}
        return [
            word for name, value in changed.items() for word in (f"--{name.replace('_', '-')}", str(value))
        ]

    @property
    def assumed_dtype(self) -> str:
        """Of every layer's cache, until an export finds that some need a wider one."""
        return narrowest_type(self.kv_dtype)


def _read_shares(shares: object) -> Shares:
    numbers = shares
    if isinstance(shares, str) and re.fullmatch(r" *[0-9]{1,9} *(, *[0-9]{1,9} *)*", shares):
        numbers = [int(each) for each in shares.split(",")]
    if not (
        isinstance(numbers, list | tuple)
        and 1 <= len(numbers) <= MAX_DEVICES
        and all(type(each) is int and 1 <= each <= MAX_SHARE for each in numbers)
    ):
        raise KVPassError(
            f"--shares must be a whole number from 1 to {MAX_SHARE} for each device, such as 1,2,4, "
            f"not {shares!r:.60}"
        )
    return lowest_terms(numbers)


def _check_count(flag: str, value: object, limit: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= limit:
        raise KVPassError(f"{flag} must be a whole number from 1 to {limit}, not {value!r}")


def check_choice(flag: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise KVPassError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
