"""What the user asks of a plan: the PLACEMENT flags, checked."""

from dataclasses import dataclass

from kvpass.cache_types import AUTO, STORAGE, narrowest_type
from kvpass.errors import KVPassError
from kvpass.planning.heads import SPLITS
from kvpass.planning.limits import MAX_CONTEXT, MAX_DEVICES, MAX_HEADS, MAX_SEQUENCES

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

    def __post_init__(self) -> None:
        _check_count("--devices", self.devices, MAX_DEVICES)
        check_choice("--split", self.split, SPLITS)
        _check_count("--kv-repeat", self.kv_repeat, MAX_HEADS)
        if self.context is not None:
            _check_count("--context", self.context, MAX_CONTEXT)
        _check_count("--max-sequences", self.max_sequences, MAX_SEQUENCES)
        check_choice("--kv-dtype", self.kv_dtype, KV_DTYPES)

    @property
    def assumed_dtype(self) -> str:
        """Of every layer's cache, until an export finds that some need a wider one."""
        return narrowest_type(self.kv_dtype)


def _check_count(flag: str, value: object, limit: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= limit:
        raise KVPassError(f"{flag} must be a whole number from 1 to {limit}, not {value!r}")


def check_choice(flag: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise KVPassError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
