"""The bytes that each token stands for. A token may be only a part of a character."""

import re
from functools import cached_property

from kvpass.runtime.text.backends import Backend

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level BPE writes each of the other bytes as a letter from U+0100 on.
_BYTE_OF_LETTER = {chr(each): each for each in _PRINTABLE} | {
    chr(0x100 + at): each for at, each in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class TokenBytes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Tokens are decoded after another, as some decoders drop the space that a text starts with.
        self._lead = backend.encode("a")[-1:]
        self._lead_text = backend.decode(self._lead, True)

    @cached_property
    def _pieces(self) -> dict[int, str | bytes]:
        return {token: piece for piece, token in self._backend.vocabulary().items()}

    def __call__(self, token: int) -> bytes:
        """Empty for an id that only pads the vocabulary."""
        if token in self._backend.added_tokens:
            return str(self._backend.added_tokens[token].content).encode()
        text = self._backend.decode([*self._lead, token], True)
        if "\ufffd" not in text:
            return text[len(self._lead_text) :].encode()
        if isinstance(piece := self._pieces[token], bytes):
            return piece
        if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if all(each in _BYTE_OF_LETTER for each in piece):
            return bytes(_BYTE_OF_LETTER[each] for each in piece)
        return text[len(self._lead_text) :].encode()
