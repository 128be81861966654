"""The kernels' arguments and data layouts, as lib/kernels.h declares them."""

from dataclasses import dataclass, fields
from enum import IntEnum

ROUNDS = 7
ROUNDS_FOR_ONE_TOKEN = 4
PANEL = 32
MAX_HEAD_WIDTH = 576
KEY_PARTS = 8
LARGEST_BUFFER = 2**31  # on a GPU, whose kernels count in 32 bits


class Element(IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    BF16_PAIRS = 3
    INT8 = 4
    INT4 = 5
    FP8 = 6


class Products(IntEnum):
    FLOATS = 0
    PAIRS = 1
    FUSED_PAIRS = 2


class NormKind(IntEnum):
    NONE = 0
    RMS = 1
    LAYER = 2


class Activation(IntEnum):
    IDENTITY = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4


CACHE_ELEMENTS = {"f32": Element.F32, "f16": Element.F16, "bf16": Element.BF16, "int8": Element.INT8}
WEIGHT_ELEMENTS = {"f32": Element.F32, "f16": Element.F16, "bf16": Element.BF16_PAIRS}
QUANTISED = (Element.INT8, Element.INT4, Element.FP8)


@dataclass(frozen=True)
class WeightFormat:
    weight_type: Element
    group: int
    groups: int
    scale_type: Element = Element.F32
    has_zeros: bool = False
    has_order: bool = False
    products: Products = Products.FLOATS


@dataclass(frozen=True)
class Kernel:
    """Called with its buffers, then tokens, workgroup and workgroups, then its integers and floats."""

    name: str
    buffers: list[str]
    integers: list[str]
    floats: list[str]

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("kvpass_")


_WEIGHT = [field.name for field in fields(WeightFormat)]
_HEAD_BUFFERS = ["qkv", "norm_weights", "cos", "sin", "slots", "indices", "table", "cache", "partials"]
_HEAD_INTEGERS = [
    *("query_heads", "kv_heads", "key_width", "value_width", "has_norm", "rotary_width"),
    *("cache_type", "pool", "pools", "page_rows", "token_part", "token_parts", "latent", "parts"),
]

LINEAR = Kernel(
    "kvpass_linear",
    ["input", "norm_weights", "weight", "bias", "residual", "out"],
    ["depth", "width", *_WEIGHT, "norm", "has_bias", "activation", "gated", "has_residual"],
    ["epsilon"],
)
EXPERT_LINEAR = Kernel(
    "kvpass_expert_linear",
    ["input", "experts", "weight", "bias", "out"],
    [
        *("depth", "width", *_WEIGHT, "has_bias", "activation", "gated"),
        *("matrices", "choices", "input_rows", "has_experts"),
    ],
    [],
)
EMBEDDING = Kernel("kvpass_embedding", ["ids", "weight", "out"], ["depth", "first_id", "rows", *_WEIGHT], [])
WRITE_CACHE = Kernel("kvpass_write_cache", _HEAD_BUFFERS, _HEAD_INTEGERS, ["epsilon"])
ATTEND = Kernel(
    "kvpass_attend",
    [*_HEAD_BUFFERS, "head_map", "slopes", "sinks", "out", "lse"],
    [*_HEAD_INTEGERS, "window", "has_slopes", "has_sinks", "has_lse"],
    ["epsilon", "scale", "soft_cap"],
)

KERNELS = {each.short_name: each for each in (LINEAR, EXPERT_LINEAR, EMBEDDING, WRITE_CACHE, ATTEND)}
