"""Prefix caching: the index of earlier prompts' pages. It compares every token, and never a hash."""

from dataclasses import dataclass

import numpy as np

from kvpass.cache_spec import ceil_div
from kvpass.runtime.arguments import ImageToken
from kvpass.runtime.cache.page_table import first_page
from kvpass.runtime.cache.pages import Page, PagePool
from kvpass.runtime.cache.state_table import Snapshots, nearest

_MAX_PREFIXES = 1024  # each request is compared with all of them


class PrefixKey:
    """Token ids, and the embeddings of those that come from images. Only equal salts match."""

    def __init__(self, tokens: list[int], salt: str | None = None) -> None:
        self.ids, self.salt = np.array(tokens, np.int32), salt
        self.images = {at: each.embedding for at, each in enumerate(tokens) if isinstance(each, ImageToken)}

    def common_length(self, other: "PrefixKey") -> int:
        length = min(len(self.ids), len(other.ids)) if self.salt == other.salt else 0
        differences = np.flatnonzero(self.ids[:length] != other.ids[:length])
        length = int(differences[0]) if len(differences) else length
        for at in sorted(at for at in self.images.keys() | other.images.keys() if at < length):
            if not np.array_equal(self.images.get(at, ()), other.images.get(at, ())):
                return at
        return length


@dataclass(eq=False)
class Prefix:
    """It counts no reference to its pages, so any of them may be lost."""

    key: PrefixKey
    pages: list[list[Page]]  # of each pool
    min_rollback_length: int  # a restored sequence lacks the sliding layers' earlier rows
    states: Snapshots | None = None  # if the model has recurrent layers


class PrefixIndex:
    def __init__(self, pools: list[PagePool]) -> None:
        self._pools = pools
        self._prefixes: list[Prefix] = []  # the latest last

    def add(self, new: Prefix) -> None:
        def is_covered(old: Prefix) -> bool:
            length = len(old.key.ids)
            if old.key.common_length(new.key) < length:
                return False
            return self._usable(new, length) >= (length if old.states is None else self._usable(old, length))

        def is_lost(old: Prefix) -> bool:
            """Lost snapshots do not count: the prefix still shows where a later prompt should take one."""
            return any(pages[0].is_lost and pages[-1].is_lost for pages in old.pages)

        kept = [old for old in self._prefixes if not is_lost(old) and not is_covered(old)]
        self._prefixes = [*kept[1 - _MAX_PREFIXES :], new]

    def longest(self, tokens: list[int], salt: str | None = None) -> tuple[Prefix | None, int, int]:
        """The best prefix for `tokens`, its usable length, and the longest match whether usable or not."""
        key, best, most, shared = PrefixKey(tokens, salt), None, 0, 0
        for prefix in reversed(self._prefixes):
            shared = max(shared, common := key.common_length(prefix.key))
            if common > most and (length := self._usable(prefix, common)) > most:
                best, most = prefix, length
        return best, most, shared

    def _usable(self, prefix: Prefix, length: int) -> int:
        """The longest start, up to `length`, from which a sequence can go on."""
        shortest = max(prefix.min_rollback_length, 1)
        while (length := length if prefix.states is None else nearest(prefix.states, length)) >= shortest:
            lost = [
                at * pool.page_tokens
                for pool, pages in zip(self._pools, prefix.pages, strict=True)
                for at in range(first_page(pool, length), ceil_div(length, pool.page_tokens))
                if pages[at].is_lost
            ]
            if not lost:
                return length
            length = min(lost)
        return 0
