"""The entry points that copy pages out and in and set page tables, and the description of what they copy."""

import re
from dataclasses import asdict, dataclass

from iree.compiler import ir

from kvpass.artifact.manifest_parts import CacheTensor, StateTensor
from kvpass.ir.builder import device_of
from kvpass.ir.cache import CacheSizes
from kvpass.ir.devices import affinity
from kvpass.ir.graph import ops_in
from kvpass.ir.pools import CACHE_DEVICE, CACHE_POOL, PAGE_COUNTS, table_name
from kvpass.ir.recurrent import read_recurrent, recurrent_ops
from kvpass.ir.symbols import append_symbols, render, symbol_name
from kvpass.planning.footprint import place_layer
from kvpass.planning.plan import Plan

# A device's further parts of the tokens are numbered from 1. Generated code keeps keys and values apart.
_NAME = re.compile(
    r"(?P<kind>cache|state)\.(?P<layer>\d+)(?:\.(?P<further>\d+))?(?:\.(?P<part>keys|values))?(?:\.d\d+)?"
)


def _pool_tensors(module: ir.Operation, kind: str) -> list[tuple[int, int, int, str, ir.Operation]]:
    """(layer, device, part of the tokens, keys or values, global), in the entry points' order."""
    found = []
    for op in ops_in(module):
        if (
            CACHE_DEVICE in op.attributes
            and (name := _NAME.fullmatch(symbol_name(op) or ""))
            and name["kind"] == kind
        ):
            place = int(name["layer"]), op.attributes[CACHE_DEVICE].value, int(name["further"] or 0)
            found.append((*place, name["part"] or "", op))
    return sorted(found, key=lambda each: each[:4])


def describe_caches(module: ir.Operation, plan: Plan, rank: int = 0) -> list[CacheTensor]:
    """For the manifest. The plan must match the trace; heads are numbered as in the checkpoint."""
    tensors = []
    for layer, device, further, part, op in _pool_tensors(module, "cache"):
        device += rank  # a rank's module is for one device
        spec = plan.specs_of(layer)[device]
        shard = place_layer(plan.cached_layers[layer], plan.placement)[device]
        tensors.append(
            CacheTensor(
                layer=layer,
                device=device,
                layout="rows" if part else "panels",
                widths={part: spec.widths[part]} if part else spec.widths,
                kv_heads=[head // plan.placement.kv_repeat for head in shard.kv_heads],
                capacity=spec.page_rows,
                token_part=shard.parts_held[further],
                token_parts=spec.token_parts,
                window=spec.window,
                dtype=spec.dtype,
                pool=op.attributes[CACHE_POOL].value,
            )
        )
    return tensors


def describe_states(module: ir.Operation) -> list[StateTensor]:
    """For the manifest. Call it before the recurrent ops are lowered."""
    pool, found = len(CacheSizes.read(module).pools) - 1, []
    for op in recurrent_ops(module):
        recurrent = read_recurrent(op)
        assert recurrent.layer is not None
        found.append(
            StateTensor(
                **asdict(recurrent.state), layer=recurrent.layer, device=device_of(op) or 0, pool=pool
            )
        )
    return sorted(found, key=lambda each: (each.layer, each.device))


@dataclass(frozen=True)
class _PoolTensor:
    number: int  # as `read_pages` and `write_pages` take it
    symbol: str | None
    type: ir.Type
    page_shape: list[int]
    pool: int
    device: int
    affinity: ir.Attribute | None
    copy_number: int  # of the global that `read_pages` copies to, which tensors of one type and device share


def _numbered_tensors(module: ir.Operation, devices: list[int | None]) -> list[_PoolTensor]:
    found = [*_pool_tensors(module, "cache"), *_pool_tensors(module, "state")]
    copies: dict[tuple[ir.Type, int], int] = {}
    tensors = []
    for number, (_, device, *_, op) in enumerate(found):
        tensor = op.attributes["type"].value
        tensors.append(
            _PoolTensor(
                number=number,
                symbol=symbol_name(op),
                type=tensor,
                page_shape=tensor.shape[1:],
                pool=op.attributes[CACHE_POOL].value,
                device=device,
                affinity=affinity(devices[device]),
                copy_number=copies.setdefault((tensor, device), number),
            )
        )
    return tensors


def add_cache_access(module: ir.Operation, sizes: CacheSizes, devices: list[int | None]) -> None:
    caches = _numbered_tensors(module, devices)
    on_devices = [[each for each in caches if each.device == device] for device in range(len(devices))]
    values = {
        "caches": caches,
        "cache_count": len(caches),
        "copies": [each for each in caches if each.copy_number == each.number],
        # A cache's number and its block. Any other number goes to block 0.
        "own_blocks": [(each.number, each.number) for each in caches[1:]],
        "copy_blocks": [(each.number, each.copy_number) for each in caches if each.copy_number],
        "devices": [
            {"number": number, "caches": own, "cache_count": len(own)}
            for number, own in enumerate(on_devices)
        ],
        "pools": range(len(sizes.pools)),
        "pool_count": len(sizes.pools),
        "header": PAGE_COUNTS + len(sizes.pools),
        "tables": {table_name(device): affinity(device) for device in devices},
    }
    append_symbols(module, render(__package__, "cache_access.mlir.j2", **values))
