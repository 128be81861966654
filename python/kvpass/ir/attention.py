"""`kvpass.attention`: attention on unexpanded keys and values, or on those in a cache."""

from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from kvpass.cache_types import STORAGE
from kvpass.ir.builder import Builder, from_attribute, to_attribute
from kvpass.ir.cache import Cache
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import functions, ops_in, replace_op
from kvpass.ir.tensors import TensorType, is_tensor, shape_of, type_of

ATTENTION = "kvpass.attention"
_OPTIONAL_OPERANDS = ("mask", "sinks", "indices", "slots", "written")
_ATTRIBUTES = (
    "head_map",
    "scale",
    "original_kv_heads",
    "kv_repeat",
    "soft_cap",
    "slopes",
    "latent_width",
    "causal",
    "window",
    "chunked",
    "checked_length",
    "token_part",
    "token_parts",
    "cache_dtype",
    "reads_layer",
    "layer",
)


@dataclass(frozen=True)
class Attention:
    query: ir.Value  # [1, query heads, tokens, key width]
    key: ir.Value  # [1, KV heads, tokens, key width]; None with a cache, as the value is
    value: ir.Value  # [1, KV heads, tokens, value width]
    head_map: tuple[int, ...]  # each query head's KV head; never decreases
    scale: float
    original_kv_heads: int  # the layer's count before any copying or sharding
    kv_repeat: int = 1
    soft_cap: float | None = None
    slopes: tuple[float, ...] | None = None  # ALiBi: each head's penalty for a token of distance
    latent_width: int | None = None  # `value` is `key`, of which this many columns count; it is cached once
    causal: bool = False
    window: int | None = None  # a token sees this many tokens, itself included
    chunked: bool = False  # of those, only the ones from the last multiple of `window` on
    checked_length: int | None = None  # how far the mask that `causal` replaced was checked
    token_part: int = 0  # only keys whose index % token_parts is token_part are seen and cached
    token_parts: int = 1
    cache_dtype: str | None = None  # what this layer's cache needs, whatever the other layers get
    reads_layer: int | None = None  # it reads that layer's cache; only layers that own one are counted
    layer: int | None = None  # after `shard`: its own number, counted likewise
    mask: ir.Value | None = None  # the graph's own: true where visible, or added to the scores
    sinks: ir.Value | None = None  # [query heads]: the score of one more key, whose value is zero
    indices: ir.Value | None = None  # [tokens]: each token's place in its sequence
    slots: ir.Value | None = None  # [tokens]: which page table is each token's
    written: ir.Value | None = None  # the result of the cache's `kvpass.write_cache`
    cache: Cache | None = None
    returns_lse: bool = False  # a second result: the scores' log-sum-exp, [1, query heads, tokens, 1]

    @property
    def query_heads(self) -> int:
        return shape_of(self.query)[1]

    @property
    def kv_heads(self) -> int:
        return self.cache.spec.kv_heads if self.cache else shape_of(self.key)[1]

    @property
    def key_width(self) -> int:
        return self.cache.spec.key_width if self.cache else shape_of(self.key)[3]

    @property
    def value_width(self) -> int:
        return self.latent_width or (self.cache.spec.value_width if self.cache else shape_of(self.value)[3])

    @property
    def latent(self) -> bool:
        return self.latent_width is not None

    @property
    def _heads(self) -> list[ir.Value]:
        return [self.query] if self.cache else [self.query, self.key, self.value]

    @property
    def result_types(self) -> list[TensorType]:
        output = type_of(self.query).with_size(3, self.value_width)
        return [output, output.with_size(3, 1)] if self.returns_lse else [output]

    def malformation(self) -> str | None:
        """Why the op is malformed, if it is."""
        heads = self._heads
        if not all(is_tensor(each) and type_of(each).rank == 4 for each in heads):
            return "query, key and value must have rank 4"
        if any(shape_of(each)[0] != 1 or type_of(each).dynamic_axes != [2] for each in heads):
            return "query, key and value must be [1, heads, ?, width]: the token count alone is dynamic"
        if any(type_of(each).dtype != "f32" for each in heads):
            return "query, key and value must be f32"
        if (
            any(shape_of(each)[1] != self.kv_heads for each in heads[1:])
            or shape_of(self.query)[3] != self.key_width
        ):
            return "the shapes of query, key and value disagree"
        in_order = list(self.head_map) == sorted(self.head_map)
        if (
            not in_order
            or len(self.head_map) != self.query_heads
            or {*self.head_map} != {*range(self.kv_heads)}
        ):
            return "consecutive query heads must share consecutive KV heads, and use all of them"
        if self.slopes is not None and (len(self.slopes) != self.query_heads or not self.causal):
            return "slopes need causal attention, and one for each query head"
        if self.sinks is not None and type_of(self.sinks) != TensorType((self.query_heads,)):
            return "sinks must be one f32 for each query head"
        if self.latent and (self.value != self.key or self.value_width > self.key_width):
            return "a latent value must be the first columns of the key"
        if self.cache_dtype not in (None, *STORAGE):
            return f"cache_dtype must be one of {', '.join(STORAGE)}"
        if self.chunked and not self.window:
            return "chunks need a window, which is their length"
        if self.cache and (self.cache.spec.window, self.cache.spec.chunked) not in (
            (0, False),
            (self.window, self.chunked),
        ):
            return "a sliding cache needs the op's window"
        if self.cache and (
            any(each is None for each in (self.indices, self.slots, self.written)) or self.mask is not None
        ):
            return "a cache needs indices, slots and its write, and no mask"
        return None

    def build(self, builder: Builder) -> ir.Operation:
        optional = {
            name: getattr(self, name) for name in _OPTIONAL_OPERANDS if getattr(self, name) is not None
        }
        # Defaults stay out of the IR.
        attributes = {
            name: getattr(self, name)
            for name in _ATTRIBUTES
            if getattr(self, name) != getattr(Attention, name, None)
        }
        return builder.custom(
            ATTENTION,
            self.result_types,
            [*self._heads, *optional.values()],
            optional_operands=list(optional) or None,
            cache=self.cache.as_attribute() if self.cache else None,
            **attributes,
        )

    def replace(self, op: ir.Operation) -> None:
        replace_op(op, *self.build(Builder(op)).results)

    @staticmethod
    def read(op: ir.Operation) -> "Attention":
        def get(name: str) -> Any:
            return from_attribute(op.attributes[name]) if name in op.attributes else None

        try:
            cache = Cache.read(op.attributes["cache"]) if "cache" in op.attributes else None
            names = ["query", *([] if cache else ["key", "value"]), *(get("optional_operands") or ())]
            fields: dict[str, Any] = {
                "key": None,
                "value": None,
                **dict(zip(names, op.operands, strict=True)),
            }
            fields |= {name: get(name) for name in _ATTRIBUTES if name in op.attributes}
            attention = Attention(**fields, cache=cache, returns_lse=len(op.results) == 2)
            malformation = attention.malformation()
        except (TypeError, ValueError, AttributeError) as error:
            malformation = str(error)
        if malformation:
            raise RefusalError(op, f"malformed {ATTENTION}: {malformation}")
        return attention


def attention_ops(module: ir.Operation) -> list[ir.Operation]:
    return [op for function in functions(module) for op in ops_in(function, ATTENTION)]


def cache_owners(module: ir.Operation) -> list[ir.Operation]:
    """The attention ops that keep keys and values of their own."""
    return [op for op in attention_ops(module) if "reads_layer" not in op.attributes]


def number_caches(module: ir.Operation) -> None:
    """Records each cache's layer before sharding, after which the order of the ops no longer shows it."""
    for number, op in enumerate(cache_owners(module)):
        op.attributes["layer"] = to_attribute(number)


def decoder_function(module: ir.Operation) -> ir.Operation:
    """The one function that has attention ops, which are verified."""
    found = [function for function in functions(module) if ops_in(function, ATTENTION)]
    if not found:
        raise RefusalError(module, f"found no {ATTENTION}; run raise-attention first")
    if len(found) > 1:
        raise RefusalError(found[1], "more than one function has attention; keep only the decoder")
    for op in ops_in(found[0], ATTENTION):
        Attention.read(op)  # refuses a malformed one
    return found[0]
