"""An answer as one of OpenAI's choices: whole, or as the pieces of a stream."""

import secrets
from abc import ABC, abstractmethod
from itertools import accumulate
from typing import Any

from kvpass.runtime.generation import Generation
from kvpass.runtime.text.tokenizer import Tokenizer
from kvpass.runtime.text.transcript import Token

_MIN_LOGPROB = -9999.0  # JSON has no infinity


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character, as OpenAI writes it
        return "bytes:" + "".join(f"\\x{each:02x}" for each in data)


class Choice(ABC):
    def __init__(self, answer: Generation, tokenizer: Tokenizer, has_logprobs: bool) -> None:
        self.answer, self._tokenizer, self._has_logprobs = answer, tokenizer, has_logprobs
        self._is_started = False

    @abstractmethod
    def render(self, tokens: list[Token], is_over: bool, is_streamed: bool) -> dict[str, Any]:
        """Of the tokens that follow those that it has been given."""

    @property
    def _finish_reason(self) -> str:
        if self.answer.finish_reason != "end":
            return "length"
        return "tool_calls" if self.answer.tool_calls else "stop"


class ChatChoice(Choice):
    _calls = 0

    def render(self, tokens: list[Token], is_over: bool, is_streamed: bool) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if not self._is_started:
            message, self._is_started = {"role": "assistant", "content": ""}, True
        if text := "".join(each.text for each in tokens):
            message["content"] = text
        if reasoning := "".join(each.reasoning for each in tokens):
            message["reasoning_content"] = reasoning
        for call in (call for each in tokens for call in each.tool_calls):
            function = {"name": call.name, "arguments": call.arguments_json}
            made = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(
                made | {"index": self._calls} if is_streamed else made
            )
            self._calls += 1
        if self._calls and not text and not is_streamed:
            message["content"] = None
        return {
            "delta" if is_streamed else "message": message,
            "logprobs": {"content": list(map(self._scored, tokens))} if self._has_logprobs else None,
            "finish_reason": self._finish_reason if is_over else None,
        }

    def _scored(self, token: Token) -> dict[str, Any]:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            data = self._tokenizer.token_bytes(token_id)
            return {"token": _name(data), "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}

        others = [entry(*each) for each in (token.top_logprobs or {}).items()]
        return entry(token.id, token.logprob or 0.0) | {"top_logprobs": others}


class TextChoice(Choice):
    def __init__(
        self, answer: Generation, tokenizer: Tokenizer, has_logprobs: bool, echoed: str | list[int] | None
    ) -> None:
        super().__init__(answer, tokenizer, has_logprobs)
        self._echoed, self._offset = echoed, 0

    def render(self, tokens: list[Token], is_over: bool, is_streamed: bool) -> dict[str, Any]:
        text, offsets, scored = "", [], []
        if self._echoed is not None and not self._is_started:
            scored = self._prompt_tokens()
            is_text = isinstance(self._echoed, str)
            text = (
                str(self._echoed)
                if is_text
                else self._tokenizer.decode(self.answer.prompt_ids, special_tokens=True)
            )
            offsets = list(accumulate((len(each.text) for each in scored), initial=0))[:-1]
            self._offset = len(text)
        self._is_started, scored = True, scored + tokens
        *starts, self._offset = accumulate((len(each.text) for each in tokens), initial=self._offset)
        return {
            "text": text + "".join(each.text for each in tokens),
            "logprobs": self._logprobs(scored) | {"text_offset": offsets + starts}
            if self._has_logprobs
            else None,
            "finish_reason": self._finish_reason if is_over else None,
        }

    def _prompt_tokens(self) -> list[Token]:
        """With the text that each has in the echo: none for a start token that the tokenizer added."""
        if not self._has_logprobs:
            return []
        ids, decode = self.answer.prompt_ids, self._tokenizer.stream([], special_tokens=True)
        texts = list(map(decode, ids))
        if isinstance(self._echoed, str) and not self._echoed.startswith(texts[0]):
            texts[0] = ""
        scores = [(None, None), *self.answer.prompt_logprobs]
        return [Token(each, text, "", *score) for each, text, score in zip(ids, texts, scores, strict=True)]

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        def name(token: int) -> str:
            return _name(self._tokenizer.token_bytes(token))

        def alternatives(token: Token) -> dict[str, float] | None:
            if token.logprob is None:
                return None
            named: dict[str, float] = {}
            for each, logprob in ((token.top_logprobs or {}) | {token.id: token.logprob}).items():
                named.setdefault(name(each), max(logprob, _MIN_LOGPROB))  # of two alike, the likelier
            return named

        return {
            "tokens": [name(each.id) for each in tokens],
            "token_logprobs": [each.logprob and max(each.logprob, _MIN_LOGPROB) for each in tokens],
            "top_logprobs": list(map(alternatives, tokens)),
        }
