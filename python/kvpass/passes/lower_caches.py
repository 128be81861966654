"""Turns cache writes, and the attention that reads them, into generated code on pools of pages.

    %written = kvpass.write_cache(..., %k, %v)        %keys, %values = call @write_cache(..., %k, %v, <pools>)
    kvpass.attention(%q, ..., %written)         =>    call @cached_attention(%q, ..., %keys, %values)

The pools are mutable globals. A write scatters into them, and attention reads them by the page table.
"""

import logging
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

from iree.compiler import ir

from kvpass.cache_spec import CacheSpec, ceil_div, stored_width
from kvpass.cache_types import OVERFLOWS, SCALED_COLUMNS
from kvpass.ir.attention import Attention, attention_ops
from kvpass.ir.builder import Builder
from kvpass.ir.cache import Cache, CacheWrite, write_ops
from kvpass.ir.graph import replace_op, users
from kvpass.ir.pools import PAGE_COUNTS, STRIDE, Pools
from kvpass.ir.symbols import append_symbols, render
from kvpass.ir.tensors import DYNAMIC, TensorType

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Part:
    """A cache's keys or its values."""

    name: str
    width: int
    stored_width: int
    scale_groups: int  # in int8


def _parts_of(spec: CacheSpec) -> list[_Part]:
    return [
        _Part(name, width, stored_width(width, spec.dtype), ceil_div(width, SCALED_COLUMNS))
        for name, width in (("key", spec.key_width), ("value", spec.value_width))
        if width
    ]


def _kv_head_of_h(head_map: tuple[int, ...]) -> str:
    """The head map as an affine expression of h, which needs no table on the device."""
    heads, group = len(head_map), head_map.count(0)
    if all(kv_head == head // group for head, kv_head in enumerate(head_map)):
        return f"h floordiv {group}"
    starts = [head for head, (before, own) in enumerate(pairwise(head_map), 1) if before != own]
    return " + ".join(f"(h + {heads - start}) floordiv {heads}" for start in starts)


def _first_seen_of_i(attention: Attention) -> str:
    """The first index that the token at index i attends to, as an affine expression. It may be negative."""
    if attention.chunked:
        return f"i - i mod {attention.window}"
    return f"i + 1 - {attention.window}" if attention.window else "0"


def _attention_values(attention: Attention, cache: Cache) -> dict[str, Any]:
    parts = _parts_of(cache.spec)
    return {
        **{name: getattr(attention, name) for name in ("query_heads", "key_width", "value_width", "window")},
        "keys": parts[0],
        "values": parts[-1],  # a latent cache has one part, for keys and values
        "kv_head_of_h": _kv_head_of_h(attention.head_map),
        "first_seen_of_i": _first_seen_of_i(attention),
        "scale": f"{attention.scale / (attention.soft_cap or 1):.9e}",
        "soft_cap": f"{attention.soft_cap:.9e}" if attention.soft_cap else None,
        "has_slopes": attention.slopes is not None,
        "has_sinks": attention.sinks is not None,
    }


class _Lowering:
    def __init__(self, module: ir.Operation) -> None:
        self._module, self.pools = module, Pools(module)
        self._callees: dict[str, str] = {}

    def lower(self, op: ir.Operation) -> None:
        write, builder = CacheWrite.read(op), Builder(op)
        cache, spec = write.cache, write.cache.spec
        shapes = {
            part: (DYNAMIC, spec.page_rows, spec.kv_heads, width) for part, width in spec.widths.items()
        }
        pages = [
            self.pools.pages(builder, cache, TensorType(shape, cache.element).as_builtin(), part)
            for part, shape in shapes.items()
        ]
        table, tensors = self.pools.table(builder).tensor, [each.tensor for each in pages]
        operands = [*map(builder.to_builtin, op.operands), table, *tensors]
        written = self._call(builder, "write_cache", cache, {}, operands, [each.type for each in tensors])
        for each, updated in zip(pages, written, strict=True):
            each.store(builder, updated)
        for reader in users(op.result):
            self._attend(reader, cache, [table, *written])
        op.erase()

    def _attend(self, op: ir.Operation, cache: Cache, globals_read: list[ir.Value]) -> None:
        attention, builder = Attention.read(op), Builder(op)
        slopes = None if attention.slopes is None else builder.floats(attention.slopes)
        inputs = [attention.query, attention.indices, attention.slots]
        inputs += [each for each in (slopes, attention.sinks) if each is not None]
        output = attention.result_types[0]
        types = [output.as_builtin(), output.with_size(3, 1).as_builtin()]
        operands = [*map(builder.to_builtin, inputs), *globals_read]
        values = _attention_values(attention, cache)
        results = self._call(builder, "cached_attention", cache, values, operands, types)
        replace_op(op, *map(builder.from_builtin, results, attention.result_types))

    def _call(
        self,
        builder: Builder,
        template: str,
        cache: Cache,
        values: dict[str, Any],
        operands: list[ir.Value],
        types: list[ir.Type],
    ) -> list[ir.Value]:
        spec, pools = cache.spec, len(self.pools.sizes.pools)
        values = values | {
            **{name: getattr(spec, name) for name in ("kv_heads", "page_rows", "token_part", "token_parts")},
            "parts": _parts_of(spec),
            "dtype": cache.element.removeprefix("s"),
            "is_int8": spec.dtype == "int8",
            "to_f32": "bitcast" if spec.dtype == "f32" else "extf",
            "from_f32": "bitcast" if spec.dtype == "f32" else "truncf",
            "scaled_columns": SCALED_COLUMNS,
            "overflow": ir.FloatAttr.get_f32(OVERFLOWS.get(spec.dtype, 0.0)),
            "pool": self.pools.number_of(cache),
            "pools": pools,
            "header": PAGE_COUNTS + pools,
            "stride_at": STRIDE,
        }
        if (key := f"{template}{values}") not in self._callees:
            name = self._callees[key] = f"{template}_{len(self._callees)}"
            append_symbols(self._module, render(__package__, f"{template}.mlir.j2", name=name, **values))
        callee = {"callee": ir.FlatSymbolRefAttr.get(self._callees[key])}
        return list(builder.create("func.call", types, operands, callee).results)


@dataclass(frozen=True)
class LowerCaches:
    name: ClassVar[str] = "lower-caches"

    def run(self, module: ir.Operation) -> None:
        if not (writes := write_ops(module)):
            return
        lowering, before = _Lowering(module), len(attention_ops(module))
        for op in writes:
            lowering.lower(op)
        lowering.pools.finish()
        lowered = before - len(attention_ops(module))
        log.debug("%s: %d attention blocks lowered to generated code", self.name, lowered)
