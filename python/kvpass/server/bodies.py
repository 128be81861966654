"""The bodies of requests. A field that is not here is refused, unless it cannot change the answer."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from kvpass.runtime.decoding.logprobs import MAX_ALTERNATIVES
from kvpass.runtime.model import MAX_ANSWERS
from kvpass.server.errors import ApiError

_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "timings_per_token", "priority"),
}
# Options of other servers that kvpass lacks, each with the value at which it does nothing.
_NEUTRAL = {
    "best_of": 1,
    "suffix": "",
    "echo": False,
    "modalities": ["text"],
    "verbosity": "medium",
    "use_beam_search": False,
    "length_penalty": 1,
    "typical_p": 1,
    "mirostat": 0,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
}

_MAX_FIELDS, _MAX_BIASES, _MAX_STOP_IDS = 256, 2**16, 1024
_MAX_BRACKETS = 2**18  # the parser keeps the GIL, and millions of lists would stop every stream for seconds

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _NamedSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # every schema is enforced
    body: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(_Strict):
    """vLLM's."""

    json_schema: dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)


class _Options(_Strict):
    """`generate` takes these as they are, and checks their values."""

    n: int = Field(1, ge=1, le=MAX_ANSWERS)
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    min_new_tokens: int | None = Field(None, validation_alias=AliasChoices("min_tokens", "min_new_tokens"))
    no_repeat_ngram_size: int | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=_MAX_BIASES)
    stop_token_ids: list[Any] | None = Field(None, max_length=_MAX_STOP_IDS)
    ignore_eos: bool | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)


class Body(_Options):
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    seed: int | None = None
    top_k: int | None = Field(None, ge=-1)
    stop: Any = None
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if data.count(b"[") + data.count(b"{") > _MAX_BRACKETS:
            raise ApiError(400, f"the body may have at most {_MAX_BRACKETS:,} opening brackets")
        try:
            given = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, "the body is not valid JSON") from error
        if not isinstance(given, dict) or len(given) > _MAX_FIELDS:
            raise ApiError(400, f"the body must be a JSON object of at most {_MAX_FIELDS} fields")
        kept = {
            name: value
            for name, value in given.items()
            if name in cls.model_fields or not (name in _WITHOUT_EFFECT or value == _NEUTRAL.get(name))
            if value is not None or name == "max_tokens"
        }
        try:
            return cls.model_validate(kept)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            name = ".".join(map(str, first["loc"]))[:80]
            if first["type"] == "extra_forbidden":
                raise ApiError(
                    400, f"kvpass does not support {name}", "unsupported_parameter", name
                ) from error
            raise ApiError(400, f"{name}: {first['msg']}", None, name) from error

    def keywords(self) -> dict[str, Any]:
        """Of `generate`, but for those that were left unset."""
        given = {name: getattr(self, name) for name in _Options.model_fields}
        given |= {
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % 2**64,
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "stop": None if self.stop == "" else self.stop,
        }
        for name, value in self._formats():
            if given[name] is not None:
                raise ApiError(400, f"the request gives two values for {name}; leave one out")
            given[name] = value
        return {name: value for name, value in given.items() if value is not None}

    def _formats(self) -> list[tuple[str, Any]]:
        found: list[tuple[str, Any]] = []
        if self.response_format.type == "json_object":
            found.append(("json_schema", {"type": "object"}))
        if self.response_format.type == "json_schema":
            if self.response_format.json_schema is None:
                raise ApiError(
                    400, "a response_format of that type needs a json_schema", None, "response_format"
                )
            found.append(("json_schema", self.response_format.json_schema.body))
        if outputs := self.structured_outputs:
            found += [(name, getattr(outputs, name)) for name in ("json_schema", "regex", "grammar")]
            if outputs.choice:
                choices = (json.dumps(each, ensure_ascii=False) for each in outputs.choice)
                found.append(("grammar", f"start: {' | '.join(choices)}"))
        return [(name, value) for name, value in found if value is not None]


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None


class CompletionBody(Body):
    prompt: Any
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: Alternatives | None = None


def in_fields(message: str) -> str:
    """The runtime names its options as flags, and a client knows them as fields."""

    def as_field(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return name if name in ChatBody.model_fields else flag[0]

    return re.sub(r"--([a-z-]+)", as_field, message.removesuffix("; --raw skips it"))
