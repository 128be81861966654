"""`kvpass.write_cache`, and the cache that it and `kvpass.attention` name."""

from dataclasses import asdict, dataclass
from functools import cmp_to_key

from iree.compiler import ir

from kvpass.cache_spec import CacheSpec, Pool
from kvpass.cache_types import STORAGE
from kvpass.ir.builder import Builder, from_attribute, to_attribute
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import functions, ops_in, users
from kvpass.ir.tensors import DYNAMIC, TensorType, is_tensor, type_of

WRITE_CACHE = "kvpass.write_cache"
# A write's result holds no data. Attention takes it, and so comes after the write.
WRITTEN = TensorType((0,), "si64")

_SIZES = "kvpass.cache_sizes"


@dataclass(frozen=True)
class Cache:
    name: str
    spec: CacheSpec

    @property
    def element(self) -> str:
        return "si8" if self.spec.dtype == "int8" else self.spec.dtype

    def as_attribute(self) -> ir.Attribute:
        fields = {
            key: value for key, value in asdict(self.spec).items() if value != getattr(CacheSpec, key, None)
        }
        return to_attribute({"name": self.name, **fields})

    @staticmethod
    def read(attribute: ir.Attribute) -> "Cache":
        fields = dict(from_attribute(attribute))
        cache = Cache(str(fields.pop("name", "")), spec := CacheSpec(**fields))
        is_sized = min(spec.kv_heads, spec.key_width) > 0 and min(spec.value_width, spec.window) >= 0
        if not (is_sized and spec.dtype in STORAGE and 0 <= spec.token_part < spec.token_parts):
            raise ValueError("its cache is impossible")
        return cache


@dataclass(frozen=True)
class CacheWrite:
    cache: Cache
    indices: ir.Value  # [tokens]: each token's place in its sequence
    slots: ir.Value  # [tokens]: which page table is its sequence's
    key: ir.Value  # [1, KV heads, tokens, key width]
    value: ir.Value | None = None

    def build(self, builder: Builder) -> ir.Value:
        operands = [self.indices, self.slots, self.key, *([] if self.value is None else [self.value])]
        return builder.custom(WRITE_CACHE, [WRITTEN], operands, cache=self.cache.as_attribute()).result

    @staticmethod
    def read(op: ir.Operation) -> "CacheWrite":
        try:
            write = CacheWrite(Cache.read(op.attributes["cache"]), *op.operands)
        except (TypeError, ValueError, KeyError) as error:
            raise RefusalError(op, f"malformed {WRITE_CACHE}: {error}") from error
        spec = write.cache.spec
        expected = [
            TensorType((1, spec.kv_heads, DYNAMIC, each))
            for each in (spec.key_width, spec.value_width)
            if each
        ]
        if [is_tensor(each) and type_of(each) for each in list(op.operands)[2:]] != expected:
            raise RefusalError(op, f"malformed {WRITE_CACHE}: its keys and values are not its cache's")
        return write


def write_ops(module: ir.Operation) -> list[ir.Operation]:
    return [op for function in functions(module) for op in ops_in(function, WRITE_CACHE)]


def readers_of(write: ir.Operation) -> list[ir.Operation]:
    """The attention ops that read a write, in program order: its own layer's comes first."""

    def order(one: ir.Operation, other: ir.Operation) -> int:
        return -1 if one.is_before_in_block(other) else 1

    return sorted(users(write.result), key=cmp_to_key(order))


@dataclass(frozen=True)
class CacheSizes:
    """A module's pools, and the sizes that they have unless its loader chooses others."""

    context: int
    slots: int
    pools: tuple[Pool, ...]

    @property
    def pages(self) -> list[int]:
        return [pool.default_pages(self.context, self.slots) for pool in self.pools]

    def attach(self, module: ir.Operation) -> None:
        pools = [
            {key: value for key, value in asdict(each).items() if value is not False} for each in self.pools
        ]
        module.attributes[_SIZES] = to_attribute(asdict(self) | {"pools": pools})

    @staticmethod
    def read(module: ir.Operation) -> "CacheSizes":
        if _SIZES not in module.attributes:
            raise RefusalError(module, f"the module has caches and no {_SIZES}; run inject-kv-cache")
        fields = from_attribute(module.attributes[_SIZES])
        return CacheSizes(fields["context"], fields["slots"], tuple(Pool(**each) for each in fields["pools"]))
