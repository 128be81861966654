"""The options of `generate`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from kvpass.artifact.generation_config import SETTINGS
from kvpass.errors import KVPassError
from kvpass.runtime.arguments import whole_number
from kvpass.runtime.decoding.logit_rules import LogitRules, Penalties
from kvpass.runtime.decoding.logprobs import MAX_ALTERNATIVES
from kvpass.runtime.decoding.sampling import Sampler
from kvpass.runtime.text.grammar import Format, format_of
from kvpass.runtime.text.stops import stop_strings
from kvpass.runtime.text.tools import Tools, tools_of


@dataclass(eq=False, repr=False)
class Decoding:
    """Checked as far as it can be without a model. None leaves a setting to the checkpoint, or off."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[Any, float] | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    min_new_tokens: int | None = None
    generation_config: Mapping[str, Any] | str | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    tools: list[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            whole_number(self.max_tokens, "--max-tokens", 0)
        for flag, count in (("--logprobs", self.logprobs), ("--prompt-logprobs", self.prompt_logprobs)):
            if count is not None:
                whole_number(count, flag, 0, MAX_ALTERNATIVES)
        for name in ("ignore_eos", "parallel_tool_calls"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise KVPassError(f"{name} must be true or false, not {value!r:.40}")
        self.sampler()
        LogitRules(self.overrides, [], 0)
        _ = self.penalties, self.stop_strings, self.stop_ids, self.format, self.offered

    def sampler(self, number: int = 0) -> Sampler:
        """For that one of several answers."""
        seed = None if self.seed is None else whole_number(self.seed, "--seed", 0) + number
        return Sampler(self.temperature, self.top_k, self.top_p, self.min_p, seed)

    @cached_property
    def overrides(self) -> dict[str, Any]:
        """Of the checkpoint's generation config."""
        given = dict.fromkeys(SETTINGS) if self.generation_config == "none" else self.generation_config
        if not isinstance(given, Mapping | None):
            raise KVPassError(f'--generation-config must be a JSON object or "none", not {given!r:.40}')
        if unknown := [name for name in given or {} if name not in SETTINGS]:
            raise KVPassError(
                f"--generation-config cannot set {unknown[0]!r:.40}; see the manual for what it can"
            )
        own = {name: getattr(self, name) for name in OPTIONS if name in SETTINGS}
        return {**(given or {}), **{name: value for name, value in own.items() if value is not None}}

    @cached_property
    def penalties(self) -> Penalties:
        return Penalties(self.presence_penalty, self.frequency_penalty, self.logit_bias)

    @cached_property
    def stop_strings(self) -> list[str]:
        return stop_strings(self.stop)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        if not isinstance(ids := [] if self.stop_token_ids is None else self.stop_token_ids, Collection):
            raise KVPassError(f"--stop-token-ids must be a list of token ids, not {ids!r:.40}")
        return frozenset(whole_number(each, "a token of --stop-token-ids", 0) for each in ids)

    @cached_property
    def format(self) -> Format | None:
        return format_of(self.json_schema, self.regex, self.grammar)

    @cached_property
    def offered(self) -> Tools | None:
        return tools_of(self.tools, self.tool_choice, self.parallel_tool_calls is not False)


OPTIONS = tuple(each.name for each in fields(Decoding))
