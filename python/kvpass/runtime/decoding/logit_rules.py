"""Penalties and bans, as transformers' logits processors apply them, and in their order; and OpenAI's."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvpass.artifact.generation_config import in_effect, refusal_of
from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number


def _number(value: Any, name: str, lowest: float) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | np.floating)
        or not lowest < value <= sys.float_info.max
    ):
        above = "" if lowest == -math.inf else f" above {lowest}"
        raise KVPassError(f"{name} must be a number{above}, not {value!r:.40}")
    return float(value)


def _listed(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list | tuple) or not value:
        raise KVPassError(f"{name} must be a list that is not empty, not {value!r:.40}")
    return list(value)


def _within(value: Any, name: str, limit: int) -> np.float32:
    if abs(number := _number(0 if value is None else value, name, -math.inf)) > limit:
        raise KVPassError(f"{name} must be from -{limit} to {limit}, not {value!r:.40}")
    return np.float32(number)


class Penalties:
    """As in OpenAI's API: they count the answer's tokens, and not the prompt's."""

    def __init__(self, presence: Any, frequency: Any, bias: Any) -> None:
        self._presence = _within(presence, "--presence-penalty", 2)
        self._frequency = _within(frequency, "--frequency-penalty", 2)
        if not isinstance(bias, Mapping | None):
            raise KVPassError(f"--logit-bias must map token ids to numbers, not {bias!r:.40}")
        biases = {}
        for key, value in (bias or {}).items():
            is_json_key = isinstance(key, str) and key.isdecimal() and len(key) < 10
            token = whole_number(int(key) if is_json_key else key, "a token of --logit-bias", 0, 2**31)
            biases[token] = _within(value, "--logit-bias", 100)
        self.tokens = list(biases)
        self._biased, self._biases = np.array(self.tokens, int), np.array(list(biases.values()), np.float32)
        self.changes_logits = bool(self._presence or self._frequency or biases)

    def apply(self, logits: np.ndarray, answer: list[int]) -> np.ndarray:
        logits = logits.copy()
        logits[self._biased] += self._biases
        tokens, counts = np.unique(np.array(answer, int), return_counts=True)
        logits[tokens] -= self._presence + self._frequency * counts.astype(np.float32)
        return logits


class LogitRules:
    def __init__(self, settings: Mapping[str, Any], end_tokens: Sequence[int], logit_count: int) -> None:
        if refusal := refusal_of(settings):
            raise KVPassError(refusal)
        given = in_effect(settings)

        def ids(value: Any, name: str) -> list[int]:
            listed = _listed([value] if isinstance(value, int) else value, name)
            return [whole_number(each, f"a token of {name}", 0) for each in listed]

        def entries(name: str) -> list[Any]:
            return _listed(given[name], name) if name in given else []

        def known(name: str) -> list[int]:
            return [each for each in ids(given[name], name) if each < logit_count] if name in given else []

        def count(name: str) -> int:
            return whole_number(given.get(name, 0), name, 0)

        self.changes_logits = bool(given.keys() - {"stop_strings"})
        self._ends = [each for each in end_tokens if 0 <= each < logit_count]
        pairs = [_listed(each, "sequence_bias") for each in entries("sequence_bias")]
        last_biases = {  # of a sequence that is listed twice, the last entry counts
            tuple(ids(pair[0], "sequence_bias")): _number(pair[-1], "sequence_bias", -math.inf)
            for pair in pairs
        }
        biases = [(list(word), bias) for word, bias in last_biases.items()]
        words = [ids(each, "bad_words_ids") for each in entries("bad_words_ids")]
        biases += [(word, -math.inf) for word in words if len(word) > 1 or word[0] not in end_tokens]
        self._biases = [(word[:-1], word[-1], bias) for word, bias in biases if word[-1] < logit_count]
        penalty = _number(given.get("repetition_penalty", 1), "repetition_penalty", 0)
        self._penalty = np.float32(min(max(penalty, 1e-30), 1e30))  # so that logits stay finite
        self._ngram, self._min_new_tokens = count("no_repeat_ngram_size"), count("min_new_tokens")
        self._min_length = 0 if settings.get("min_new_tokens") is not None else count("min_length")
        self._forced_first, self._forced_last = known("forced_bos_token_id"), known("forced_eos_token_id")
        self._suppressed, self._suppressed_first = known("suppress_tokens"), known("begin_suppress_tokens")
        stops = given.get("stop_strings", [])
        self.stop_strings: list[str] = [stops] if isinstance(stops, str) else entries("stop_strings")
        if not all(isinstance(each, str) and each for each in self.stop_strings):
            raise KVPassError(f"stop_strings must be texts that are not empty, not {stops!r:.40}")

    def apply(self, logits: np.ndarray, tokens: list[int], new_tokens: int, is_last: bool) -> np.ndarray:
        """For the token after `tokens`, of which the last `new_tokens` are the answer so far."""
        if not self.changes_logits:
            return logits
        logits, seen = logits.copy(), np.array(tokens)
        for start, token, bias in self._biases:
            if not start or tokens[-len(start) :] == start:
                logits[token] += bias
        if self._penalty != 1:
            scores = logits[repeated := seen[seen < len(logits)]]
            logits[repeated] = np.where(scores < 0, scores * self._penalty, scores / self._penalty)
        if 0 < self._ngram <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(seen, self._ngram)
            banned = ngrams[(ngrams[:, :-1] == seen[len(seen) + 1 - self._ngram :]).all(1), -1]
            logits[banned[banned < len(logits)]] = -np.inf
        if new_tokens < self._min_new_tokens or len(tokens) < self._min_length:
            logits[self._ends] = -np.inf
        if forced := (is_last and self._forced_last) or (len(tokens) == 1 and self._forced_first):
            logits[:] = -np.inf
            logits[forced] = 0
        logits[self._suppressed] = -np.inf
        if new_tokens == int(len(tokens) - new_tokens == 1 and bool(self._forced_first)):
            logits[self._suppressed_first] = -np.inf
        return logits
