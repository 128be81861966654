"""The kernels' parameters and constants. lib/abi_header.py makes the C declarations from this file alone.

lib/kernels.h says what each kernel does with them.
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from enum import IntEnum

# The workgroups for each worker. With 8 or more, IREE hands them out in batches, which balances worse.
ROUNDS = 7
ROUNDS_FOR_FEW_TOKENS, FEW_TOKENS = 4, 32
PANEL = 32  # the output columns of a weight's panel, and the tokens of a block of keys
MAX_HEAD_WIDTH = 576
MAX_STATE_ROWS = 256  # a scan's key width, and how far back a convolution reaches
STATE_SNAPSHOTS = 15  # in a slot's page table
KEY_PARTS = 8  # split-KV: the most parts that attention divides a token's keys into
PART_SLOTS = 64  # the most parts of all a call's tokens together
LARGEST_BUFFER = 2**31  # on a GPU, whose kernels count in 32 bits

# A projection takes its depth a chunk at a time: at most so many rows of a panel, in so many groups.
CHUNK_ROWS = 256
CHUNK_GROUPS = 16
LINE_ROWS = 8  # the rows of a group or a chunk are a multiple of this
INT8_GROUP = 32  # the inputs that share a scale in int8; a weight's groups must be multiples of it
PLACE_BYTES = 8  # of a packed row's number and expert

# The CUDA kernels.
SLAB = 32  # the rows of a panel that a warp multiplies at once
BATCH_ROWS, PREFILL_ROWS = 16, 128  # the most that a block projects together, of a few tokens and of many
BLOCK_HEADS = 8  # the most queries of a token for which a block reads a KV head
CUDA_HEAD_WIDTH = 256  # the widest that they take


class Element(IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    BF16_PAIRS = 3
    INT8 = 4
    INT4 = 5
    FP8 = 6
    BF12 = 7
    FP4 = 8
    E8M0 = 9  # a scale that is a power of two


class Dot(IntEnum):
    """The type in which inputs and weights are multiplied."""

    F32 = 0
    I16 = 1
    I8 = 2
    I8_SCALED = 3  # for int8 weights on x86 without VNNI, which sums byte products in 16 bits
    BF16 = 4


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
QUANTISED = (Element.INT8, Element.INT4, Element.FP8, Element.FP4)
DOTS = {"f32": Dot.F32, "int16": Dot.I16, "int8": Dot.I8, "bf16": Dot.BF16}
# A chunk of a packed row: its values, then a float for each group.
RECORD_BYTES = {
    dot: size * CHUNK_ROWS + 4 * CHUNK_GROUPS for dot, size in zip(Dot, (4, 2, 1, 2, 2), strict=True)
}


def chunk_rows(depth: int, group: int = 1) -> int:
    """Chunks are as long as they can be, and about equal."""
    step = max(group, LINE_ROWS)
    steps, most = -(-depth // step), CHUNK_ROWS // step
    chunks = -(-steps // (most if group == 1 else min(most, CHUNK_GROUPS)))
    return -(-steps // chunks) * step


@dataclass(frozen=True)
class WeightFormat:
    weight_type: Element
    group: int
    groups: int
    scale_type: Element = Element.F32
    has_zeros: bool = False
    has_order: bool = False
    dot: Dot = Dot.F32
    chunk_rows: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "chunk_rows", chunk_rows(self.group * self.groups, self.group))


def packed_row_bytes(constants: Mapping[str, float]) -> int:
    chunks = -(-constants["group"] * constants["groups"] // constants["chunk_rows"])
    return int(chunks) * RECORD_BYTES[Dot(int(constants["dot"]))] + PLACE_BYTES


def partials_floats(query_heads: int, value_width: int) -> int:
    """For each head and slot: a count of finished parts, and a part's sums, largest score and total."""
    return query_heads * PART_SLOTS * (value_width + 3)


INTEGER, FLOAT = "int64_t", "float"


@dataclass(frozen=True)
class Struct:
    """Every field takes 8 bytes. A pointer to a buffer that a call lacks is null."""

    name: str
    members: Mapping[str, "str | Struct"]  # with their C types

    def words(self) -> Iterator[tuple[str, str]]:
        for name, kind in self.members.items():
            yield from kind.words() if isinstance(kind, Struct) else [(name, kind)]


@dataclass(frozen=True)
class Kernel:
    name: str
    function: str  # which takes a pointer to the parameters
    parameters: Struct
    defaults: Mapping[str, float] = field(default_factory=dict)

    def constant_words(self, constants: Mapping[str, float]) -> dict[str, int]:
        """Every field as an int64, in order. The buffers and the work are 0, for the caller to fill."""
        given, words = {**self.defaults, **constants, **dict.fromkeys(WORK.members, 0)}, {}
        for name, kind in self.parameters.words():
            if kind == FLOAT:
                words[name] = int.from_bytes(struct.pack("<f", given[name]), "little")
            else:
                words[name] = int(given[name]) if kind == INTEGER else 0
        return words


def _all(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


WORK = Struct("work", _all(INTEGER, "tokens workgroup workgroups"))
FORMAT = Struct("format", {each.name: INTEGER for each in fields(WeightFormat)})

_LINEAR = Struct(
    "linear",
    {
        "work": WORK,
        **_all("const float *", "input norm_weights bias residual"),
        "experts": "const int64_t *",
        "weight": "const char *",
        "packed_inputs": "char *",
        "out": "float *",
        "format": FORMAT,
        **_all(INTEGER, "depth width norm activation gated matrices choices input_rows"),
        "epsilon": FLOAT,
    },
)
_EMBEDDING = Struct(
    "embedding",
    {
        "work": WORK,
        "ids": "const int64_t *",
        "weight": "const char *",
        "out": "float *",
        "format": FORMAT,
        **_all(INTEGER, "depth first_id rows"),
    },
)
_HEADS = Struct(
    "heads",
    {
        "work": WORK,
        **_all("const float *", "qkv norm_weights cos sin"),
        **_all("const int64_t *", "slots indices"),
        "table": "const int32_t *",
        "cache": "char *",
        "partials": "float *",
        **_all(INTEGER, "query_heads kv_heads key_width value_width key_columns value_columns"),
        **_all(INTEGER, "rotary_start rotary_width interleaved norms_last has_value_norm"),
        **_all(INTEGER, "cache_type pool pools page_rows token_part token_parts latent queries_only"),
        "epsilon": FLOAT,
    },
)
_ATTENTION = Struct(
    "attention",
    {
        "heads": _HEADS,
        "head_map": "const int64_t *",
        **_all("const float *", "slopes sinks"),
        **_all("float *", "out lse"),
        **_all(INTEGER, "window chunked dot"),
        **_all(FLOAT, "scale soft_cap"),
    },
)
_STATES = Struct(
    "states",
    {
        "work": WORK,
        **_all("const int64_t *", "slots indices"),
        "table": "const int32_t *",
        **_all("float *", "state out"),
        **_all(INTEGER, "pool pools"),
    },
)
_CONVOLUTION = Struct(
    "convolution",
    {
        "states": _STATES,
        **_all("const float *", "input weight bias"),
        **_all(INTEGER, "channels taps dilation activation"),
    },
)
_SCAN = Struct(
    "scan",
    {
        "states": _STATES,
        **_all("const float *", "query key value decay beta"),
        **_all(INTEGER, "key_heads key_width heads value_width decay_width group group_start is_delta"),
    },
)

_ONE_MATRIX = {"matrices": 1, "choices": 1, "input_rows": 1}
_NO_NORM = {"norm": NormKind.NONE, "epsilon": 0.0}

PACK_INPUTS = Kernel("pack_inputs", "kvpass_pack_inputs", _LINEAR, _ONE_MATRIX | _NO_NORM)
LINEAR = Kernel("linear", "kvpass_linear", _LINEAR, _ONE_MATRIX)
EXPERT_LINEAR = Kernel("expert_linear", "kvpass_linear", _LINEAR, _NO_NORM)
EMBEDDING = Kernel("embedding", "kvpass_embedding", _EMBEDDING)
WRITE_CACHE = Kernel("write_cache", "kvpass_write_cache", _HEADS, {"queries_only": 0})
ATTEND = Kernel("attend", "kvpass_attend", _ATTENTION, {"queries_only": 0, "chunked": 0})
CONVOLVE = Kernel("convolve", "kvpass_convolve", _CONVOLUTION)
SCAN = Kernel("scan", "kvpass_scan", _SCAN)

KERNELS = {
    each.name: each
    for each in (PACK_INPUTS, LINEAR, EXPERT_LINEAR, EMBEDDING, WRITE_CACHE, ATTEND, CONVOLVE, SCAN)
}
