"""Byte counts as people write and read them."""

import re
from collections.abc import Sequence
from fractions import Fraction

from kvpass.errors import KVPassError

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([KMGTP])(i?B|i)?|B)?", re.IGNORECASE | re.ASCII)


def parse_size(size: str | int, flag: str = "--memory") -> int:
    """Bytes in "24GiB" or "24G" (powers of 1024), "24GB" (powers of 1000), or a plain number of bytes."""
    count = size if type(size) is int else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, suffix = match.groups("")
        base = 1000 if suffix.upper() == "B" else 1024
        count = int(Fraction(number) * base ** (_PREFIXES.index(prefix.upper()) + 1 if prefix else 0))
    if not 1 <= count < 2**63:
        raise KVPassError(f"{flag} must be a size such as 24GiB, 80GB or 512MiB, not {size!r:.40}")
    return count


def parse_sizes(sizes: str | int | Sequence[str | int]) -> list[int]:
    """One size, a list of them, or text with commas between them."""
    if isinstance(sizes, list | tuple) and sizes:
        return [parse_size(each) for each in sizes]
    if isinstance(sizes, str) and re.search(r"(^|,)\s*\d+,\d{1,3}\s*[A-Za-z]", sizes):
        raise KVPassError(f"--memory takes a comma only between sizes with their units, not {sizes!r:.40}")
    return [parse_size(each) for each in (sizes.split(",") if isinstance(sizes, str) else [sizes])]  # type: ignore[arg-type]


def format_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.2f} {_PREFIXES[power - 1]}iB" if power else f"{count} B"
