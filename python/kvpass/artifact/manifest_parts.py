"""The sections of manifest.json. docs/artifact.md describes them, and msgspec checks their annotations."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from kvpass.cache_spec import StateSpec
from kvpass.cache_types import STORAGE

Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[int, Meta(ge=1, le=2**62)]
Ascii = Annotated[str, Meta(pattern=r"^[\x00-\x7f]*$")]  # a saved cache's metadata repeats these


@dataclass(frozen=True)
class Interface:
    """The sizes that a caller of the module must know."""

    vocab_size: Positive
    logit_count: Positive
    embedding_width: Positive
    context: Positive  # a default, which a load may change
    max_sequences: Positive  # likewise
    longest_context: Positive
    devices: Annotated[int, Meta(ge=1, le=512)]
    ring: Count  # with the fixed page tables, the tokens in the shortest ring; 0 if there is none
    ring_slack: Count  # with rings, a call takes at most this many tokens and one
    rope_switch: Count  # the length beyond which the model changes its RoPE table; `context` stops there
    largest_shift: Count  # how much may be added to all of a sequence's positions, changing no logit
    step_weight_bytes: Count  # what the kernels read of the weights for one token; 0 without kernels


@dataclass(frozen=True)
class CacheTensor:
    """What one page of one of the module's cache tensors holds."""

    layer: int  # among the layers that have a cache
    device: Count
    layout: str  # "rows" is [capacity][heads][width]; "panels" is the kernels'
    widths: Annotated[dict[str, Positive], Meta(min_length=1)]  # of "keys", "values" or both
    kv_heads: Annotated[list[Count], Meta(min_length=1)]  # as the model numbers them, before any copying
    capacity: Positive  # rows
    token_part: Count  # it holds the tokens whose index % token_parts is this
    token_parts: Positive
    window: Count  # the layer's, if it keeps only its latest tokens; or else 0
    dtype: str
    pool: Count

    @property
    def elements(self) -> int:
        return len(self.kv_heads) * self.capacity * sum(self.widths.values())

    @property
    def byte_size(self) -> int:
        return self.elements * STORAGE[self.dtype].itemsize


@dataclass(frozen=True)
class StateTensor(StateSpec):
    """What one page of one of the module's state tensors holds."""

    layer: int  # among the recurrent ops
    device: Count
    pool: Count

    dtype = "f32"

    @property
    def elements(self) -> int:
        return self.page_elements

    @property
    def byte_size(self) -> int:
        return self.page_bytes


@dataclass(frozen=True)
class Work:
    """Multiply-adds in a prefill."""

    for_each_token: int
    windows: list[int]  # of the layers; 0 is none
    for_each_key: list[int]  # that a token sees, in the layers of each window


@dataclass(frozen=True)
class Source:
    model: str  # a hub id or a folder
    revision: str  # the hub's commit; empty for a folder
    identity: Ascii
    digests: dict[str, str] = field(default_factory=dict)  # of its weights, by their inodes, sizes and times


@dataclass(frozen=True)
class TargetDescription:
    name: str
    arch: str
    machine: str
    cpu_features: list[str]
    device_uri: str  # for stock tools; {} stands for a device's number
    largest_buffer: int = 0  # in bytes, if the kernels have a limit
    kernels: str = ""  # on a CPU, their instruction set, which `arch` need not name

    @property
    def is_host(self) -> bool:
        """Whether its devices are the host's own cores and memory."""
        return self.name == "cpu"


@dataclass(frozen=True)
class TextSettings:
    end_tokens: list[int]
    special_tokens: dict[str, str]  # what a chat template may name
    content_in_parts: bool  # the template takes a message's content as a list of text and images
    template_is_processors: bool = False  # a processor's template may leave the start token to the tokenizer
    split_special_tokens: bool = False  # as in transformers: special tokens in a text are always plain text
    chat_control_tokens: list[str] = field(default_factory=list)  # if the tokenizer lists them
    needs_transformers: bool = False  # tokenizer.json alone does not do what the tokenizer does
    has_own_code: bool = False
    refusal: str = ""  # why the checkpoint's tokenizer is not here
    response_template: dict[str, Any] = field(default_factory=dict)  # transformers' form; for reasoning
    generation: dict[str, Any] = field(default_factory=dict)  # settings that change the greedy text
    sampling: dict[str, Any] = field(default_factory=dict)  # the generation config's, for the server
    # How it writes a call: the `field` of a response template, and the `ends` of its turn. For grammars, a
    # call's `delimiters`, and the `constrained_field` that parses a call written with them.
    tool_calls: dict[str, Any] = field(default_factory=dict)
