"""The globals of a paged cache, which kernels and generated code share.

Sizes are immutable globals, so that IREE can replay a decode step's commands. Each device has a page table:

    slots, context, stride, the pages of each pool; then [slots][pools][stride] page numbers

It starts with fixed tables, in which a sliding layer's pages form a ring, and state has no snapshots.
"""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir

from kvpass.cache_spec import STATE_ENTRIES, STATE_POOL
from kvpass.ir.builder import Builder
from kvpass.ir.cache import Cache, CacheSizes
from kvpass.ir.devices import affinity, device_count, device_name
from kvpass.ir.graph import ops_in
from kvpass.ir.recurrent import Recurrent
from kvpass.ir.symbols import append_symbols, render, symbol_name
from kvpass.ir.tensors import DYNAMIC, TensorType

CACHE_DEVICE, CACHE_POOL = "kvpass.cache_device", "kvpass.cache_pool"
# The offsets of a page table's header fields.
SLOTS, CONTEXT, STRIDE, PAGE_COUNTS = range(4)
TABLE_TYPE = "tensor<?xi32>"


def table_name(device: int | None) -> str:
    return "pages.table" if device is None else f"pages.table.{device_name(device)}"


def table_devices(module: ir.Operation) -> list[int | None]:
    return [None] if device_count(module) == 1 else list(range(device_count(module)))


@dataclass(frozen=True)
class Sized:
    """A global tensor, loaded, and its one dynamic size."""

    name: str
    tensor: ir.Value
    size: ir.Value

    def store(self, builder: Builder, value: ir.Value) -> None:
        builder.create("util.global.store", [], [value], {"global": ir.FlatSymbolRefAttr.get(self.name)})


def _load(builder: Builder, name: str, tensor: ir.Type, size_name: str) -> Sized:
    def load(symbol: str, result: ir.Type) -> ir.Value:
        return builder.create(
            "util.global.load", [result], [], {"global": ir.FlatSymbolRefAttr.get(symbol)}
        ).result

    return Sized(name, load(name, tensor), load(size_name, ir.IndexType.get()))


def _page_tables_text(sizes: CacheSizes, devices: list[int | None]) -> str:
    numbers = range(len(sizes.pools))
    header = ["%slots", "%context", "%stride", *(f"%count_{number}" for number in numbers)]
    # An element is the value of the last choice whose selector equals its number: a page, or a header field.
    choices = [("%pool", number, f"%page_{number}") for number in numbers]
    choices += [("%at", at, field) for at, field in enumerate(header)]
    return render(
        __package__,
        "page_tables.mlir.j2",
        sizes=sizes,
        pool_count=len(sizes.pools),
        rings=[(pool, pool.pages_held(sizes.context)) for pool in sizes.pools],
        page_tokens=min(pool.page_tokens for pool in sizes.pools if not pool.holds_state),
        least_stride=STATE_ENTRIES if STATE_POOL in sizes.pools else 1,
        header=len(header),
        choices=choices,
        last_choice=len(choices),
        tables={table_name(device): affinity(device) for device in devices},
    )


class Pools:
    """Declares each global once. Call `finish` when all caches have been asked for."""

    def __init__(self, module: ir.Operation) -> None:
        self._module, self.sizes = module, CacheSizes.read(module)
        self._tensors: list[dict[str, object]] = []

    def number_of(self, cache: Cache) -> int:
        return self.sizes.pools.index(cache.spec.pool)

    def table(self, builder: Builder) -> Sized:
        return _load(builder, table_name(builder.device), ir.Type.parse(TABLE_TYPE), "pages.table_length")

    def pages(self, builder: Builder, cache: Cache, tensor: ir.Type, part: str = "") -> Sized:
        """`tensor` is [pages, ...]."""
        return self._declare(builder, [cache.name, part], tensor, self.number_of(cache))

    def dispatch_on_state(
        self, builder: Builder, op: Recurrent, call: Callable[..., list[ir.Value]], **more_constants: int
    ) -> ir.Value:
        """`call` takes what `KernelCalls.call` does after the kernel. Returns the op's result."""
        tensor = TensorType((DYNAMIC, op.state.page_elements)).as_builtin()
        pool = self.sizes.pools.index(STATE_POOL)
        pages, table = self._declare(builder, ["state", str(op.layer)], tensor, pool), self.table(builder)
        inputs = op.tensors | {
            "slots": op.slots,
            "indices": op.indices,
            "table": table.tensor,
            "state": pages.tensor,
        }
        constants = op.constants | more_constants | {"pool": pool, "pools": len(self.sizes.pools)}
        sizes = {"table": table.size, "state": pages.size}
        result, changed = call(inputs, constants, {"out": op.result_type}, ["state"], sizes)
        pages.store(builder, changed)
        return result

    def _declare(self, builder: Builder, names: list[str], tensor: ir.Type, pool: int) -> Sized:
        device = builder.device
        name = ".".join(filter(None, [*names, None if device is None else device_name(device)]))
        self._tensors.append(
            {"name": name, "type": tensor, "pool": pool, "device": device or 0, "affinity": affinity(device)}
        )
        return _load(builder, name, tensor, f"pages.count.{pool}")

    def finish(self) -> None:
        sizes, before = self.sizes, ops_in(self._module)
        if "pages.slots" not in map(symbol_name, before):
            append_symbols(self._module, _page_tables_text(sizes, table_devices(self._module)))
        append_symbols(self._module, render(__package__, "pools.mlir.j2", tensors=self._tensors, sizes=sizes))
        # IREE fails on a function that uses a dynamic global before its definition.
        first_function = next(op for op in before if op.name in ("func.func", "util.func"))
        for op in ops_in(self._module)[len(before) :]:
            op.move_before(first_function)
