"""Turns `kvpass.write_cache`, and the attention that reads it, into generated code on global pools."""

from itertools import pairwise
from typing import Any

from iree.compiler import ir

from kvpass.cache_types import OVERFLOWS, SCALED_COLUMNS
from kvpass.ir.attention import Attention
from kvpass.ir.builder import Builder
from kvpass.ir.cache import Cache, CacheWrite, write_ops
from kvpass.ir.graph import replace_op, users
from kvpass.ir.pools import PAGE_COUNTS, STRIDE, Pools
from kvpass.ir.symbols import append_symbols, render
from kvpass.ir.tensors import DYNAMIC, TensorType


def _kv_head_of_h(head_map: tuple[int, ...]) -> str:
    """The head map as an affine expression of h, which needs no table on the device."""
    heads, group = len(head_map), head_map.count(0)
    if all(kv_head == head // group for head, kv_head in enumerate(head_map)):
        return f"h floordiv {group}"
    starts = [head for head, (before, own) in enumerate(pairwise(head_map), 1) if before != own]
    return " + ".join(f"(h + {heads - start}) floordiv {heads}" for start in starts)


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
        per_head = {"slopes": attention.slopes and builder.floats(attention.slopes), "sinks": attention.sinks}
        per_head = {name: value for name, value in per_head.items() if value is not None}
        names = ("query_heads", "key_width", "value_width", "scale", "soft_cap", "window", "chunked")
        options = {name: getattr(attention, name) for name in names}
        options |= {"kv_head_of_h": _kv_head_of_h(attention.head_map), "per_head": list(per_head)}
        inputs = [attention.query, attention.indices, attention.slots, *per_head.values()]
        output = attention.result_types[0]
        types = [output.as_builtin(), output.with_size(3, 1).as_builtin()]
        operands = [*map(builder.to_builtin, inputs), *globals_read]
        results = self._call(builder, "cached_attention", cache, options, operands, types)
        replace_op(op, *map(builder.from_builtin, results, attention.result_types))

    def _call(
        self,
        builder: Builder,
        template: str,
        cache: Cache,
        options: dict[str, Any],
        operands: list[ir.Value],
        types: list[ir.Type],
    ) -> list[ir.Value]:
        spec, pools = cache.spec, len(self.pools.sizes.pools)
        widths = {part: each for part, each in (("key", spec.key_width), ("value", spec.value_width)) if each}
        options = options | {
            name: getattr(spec, name) for name in ("kv_heads", "page_rows", "token_part", "token_parts")
        }
        options |= {
            "dtype": cache.element.removeprefix("s"),
            "scaled": SCALED_COLUMNS,
            "overflow": ir.FloatAttr.get_f32(OVERFLOWS.get(spec.dtype, 0.0)),
            "widths": widths,
            "stored_widths": dict(zip(widths, spec.widths.values(), strict=True)),
            "pool": self.pools.number_of(cache),
            "pools": pools,
            "header": PAGE_COUNTS + pools,
            "stride_at": STRIDE,
        }
        if (key := f"{template}{options}") not in self._callees:
            name = self._callees[key] = f"{template}_{len(self._callees)}"
            append_symbols(
                self._module, render(__package__, f"pages.mlir.j2 {template}.mlir.j2", name=name, **options)
            )
        callee = {"callee": ir.FlatSymbolRefAttr.get(self._callees[key])}
        return list(builder.create("func.call", types, operands, callee).results)


def lower_caches(module: ir.Operation) -> None:
    if ops := write_ops(module):
        lowering = _Lowering(module)
        for op in ops:
            lowering.lower(op)
        lowering.pools.finish()
