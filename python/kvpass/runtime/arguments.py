"""Checks on what callers pass."""

import json
import operator
from collections.abc import Iterable
from itertools import islice
from typing import Any, Self

import numpy as np

from kvpass.errors import KVPassError, one_line

MAX_TOKENS_IN_A_CALL = 2**22


class ImageToken(int):
    """A token whose embedding comes from an image, and not from the model's table."""

    embedding: np.ndarray

    def __new__(cls, token: int, embedding: np.ndarray) -> Self:
        made = super().__new__(cls, token)
        made.embedding = embedding
        return made


def whole_number(value: Any, what: str, lowest: int, highest: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < lowest or (highest is not None and number > highest):
        allowed = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"
        raise KVPassError(f"{what} must be a whole number {allowed}, not {value!r:.40}")
    return number


def json_text(value: Any, what: str, most_bytes: int = 2**31) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise KVPassError(f"{what} cannot be written as JSON in UTF-8: {one_line(error)}") from error
    if size > most_bytes:
        raise KVPassError(f"{what} has {size:,} bytes, and may have at most {most_bytes:,}")
    return text


def token_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    try:
        listed = ids.tolist() if hasattr(ids, "tolist") else list(islice(ids, MAX_TOKENS_IN_A_CALL + 1))
    except TypeError:
        listed = None
    if not isinstance(listed, list) or isinstance(ids, str | bytes):
        raise KVPassError(f"token ids must be a list of whole numbers, not {ids!r:.40}")
    if len(listed) > MAX_TOKENS_IN_A_CALL:
        raise KVPassError(f"a call takes at most {MAX_TOKENS_IN_A_CALL:,} tokens")
    if not listed:
        raise KVPassError("there are no tokens to run; give at least one")
    return [
        token if isinstance(token, ImageToken) else whole_number(token, "a token id", 0, vocab_size - 1)
        for token in listed
    ]
