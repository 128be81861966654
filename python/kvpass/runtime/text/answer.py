"""One answer: how each of its tokens is chosen, what text they make, and where it ends."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kvpass.artifact.generation_config import SETTINGS
from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.decoding.logit_rules import LogitRules
from kvpass.runtime.decoding.sampling import Sampler
from kvpass.runtime.text.backends import Stream
from kvpass.runtime.text.response import ResponseReader
from kvpass.runtime.text.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty while a character is incomplete, for special tokens, and without a tokenizer
    reasoning: str = ""


class Decoding:
    """What a caller asks of its answers. None leaves a setting to the checkpoint's generation config."""

    def __init__(
        self,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        generation_config: Mapping[str, Any] | str | None = None,
        **settings: Any,
    ) -> None:
        self.max_tokens = whole_number(max_tokens, "--max-tokens", 0)
        self.sampler = Sampler(temperature, top_k, top_p, seed)
        if generation_config == "none":
            generation_config = dict.fromkeys(SETTINGS)
        if not isinstance(generation_config, Mapping | None):
            raise KVPassError(
                f'--generation-config must be a JSON object or "none", not {generation_config!r:.40}'
            )
        self.overrides = {**(generation_config or {}), **{k: v for k, v in settings.items() if v is not None}}
        if unknown := [name for name in self.overrides if name not in SETTINGS]:
            raise KVPassError(
                f"--generation-config cannot set {unknown[0]!r:.40}; see the manual for what it can"
            )
        LogitRules(self.overrides, [], 0)  # refuses a bad value before any model is exported


class Answer:
    """With `is_chat`, the prompt ends as the chat template starts an answer, so reasoning is told apart."""

    def __init__(
        self, prompt: list[int], decoding: Decoding, tokenizer: Tokenizer, logit_count: int, *, is_chat: bool
    ) -> None:
        self.prompt, self.sampler, self._max_tokens = prompt, decoding.sampler, decoding.max_tokens
        self._tokenizer, self._end_tokens = tokenizer, tokenizer.settings.end_tokens
        self._rules = LogitRules(
            tokenizer.settings.generation | decoding.overrides, self._end_tokens, logit_count
        )
        if self._rules.stop_strings and not tokenizer.exists:
            raise KVPassError(
                "stop_strings need a tokenizer; --generation-config none generates without them"
            )
        self._has_reasoning = is_chat and bool(tokenizer.settings.response_template)
        self.ids: list[int] = []
        self.finish: str | None = None if self._max_tokens else "length"  # as `finish_reason`
        self._held: list[Token] = []  # the latest, to which text that the reader holds back may yet be added
        self._tail = ""  # of the text, the prompt's too, where a stop string may have begun
        if stops := self._rules.stop_strings:
            most_bytes = max(len(each.encode(errors="replace")) for each in stops)
            self._tail = tokenizer.decode(prompt[-most_bytes:], special_tokens=True)

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - len(self.ids)

    @property
    def needs_logits(self) -> bool:
        """Otherwise the device's own greedy token will do."""
        return self._rules.changes_logits or not self.sampler.is_greedy

    def scores(self, logits: np.ndarray, draft: list[int]) -> np.ndarray:
        """What the sampler is given for the token after the answer so far and `draft`."""
        if not self._rules.changes_logits:
            return logits
        new = self.ids + draft
        return self._rules.apply(logits, self.prompt + new, len(new), len(new) + 1 == self._max_tokens)

    def choose(self, row: Any) -> int:
        """From logits, or from the greedy token if they are not needed."""
        return self.sampler.choose(self.scores(row, [])) if isinstance(row, np.ndarray) else int(row)

    def add(self, token: int) -> list[Token]:
        """Gives the tokens whose text is now known."""
        if token in self._end_tokens:
            return self.end("end")
        self.ids.append(token)
        if self._has_reasoning:
            ready, self._held = self._held, [Token(token, *self._reader.read(token))]
        else:
            ready = [Token(token, self._text(token))]
        if self._rules.stop_strings and self._completes_stop_string(token):
            return ready + self.end("end")
        return ready if self.tokens_left else ready + self.end("length")

    def end(self, reason: str) -> list[Token]:
        """Gives any token that was held back."""
        self.finish = reason
        if not self._held:
            return []
        last, (text, reasoning) = self._held.pop(), self._reader.finish()
        return [replace(last, text=last.text + text, reasoning=last.reasoning + reasoning)]

    def _completes_stop_string(self, token: int) -> bool:
        known, text, stops = len(self._tail), self._tail + self._whole_text(token), self._rules.stop_strings
        self._tail = text[-max(map(len, stops)) :]
        return any(each in text[max(known + 1 - len(each), 0) :] for each in stops)

    @cached_property
    def _text(self) -> Stream:
        return self._tokenizer.stream(self.prompt)

    @cached_property
    def _whole_text(self) -> Stream:
        return self._tokenizer.stream(self.prompt, special_tokens=True)

    @cached_property
    def _reader(self) -> ResponseReader:
        return ResponseReader(self._tokenizer, self.prompt)
