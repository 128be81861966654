"""Hands cached attention to the kernels, with RoPE and per-head norms, after one fused projection."""

from collections import Counter

from iree.compiler import ir

from kvpass.cache_spec import stored_width
from kvpass.ir.attention import Attention
from kvpass.ir.builder import Builder, device_of
from kvpass.ir.cache import Cache, CacheWrite, readers_of
from kvpass.ir.graph import produced_by, replace_op
from kvpass.ir.parameters import are_quantised_alike
from kvpass.ir.pools import Pools
from kvpass.ir.tensors import DYNAMIC, TensorType, type_of
from kvpass.targets.kernels import abi
from kvpass.targets.kernels.abi import CACHE_ELEMENTS, MAX_HEAD_WIDTH
from kvpass.targets.kernels.dispatch import KernelCalls
from kvpass.targets.kernels.matchers import Heads
from kvpass.targets.kernels.offload_linear import fits_kernel
from kvpass.targets.kernels.packing import biases_of, weight_of
from kvpass.targets.kernels.prepared_heads import as_row, prepare_heads


def _fused_qkv(builder: Builder, qkv: list[Heads]) -> ir.Value:
    """A row per token with its queries, keys and values."""
    linears = [produced_by(heads.source, "aten.linear") for heads in qkv]
    parts = [
        (linear, heads.elements)
        for linear, heads in zip(linears, qkv, strict=True)
        if linear is not None and fits_kernel(linear) and device_of(linear) == builder.device
    ]
    sources, weights = ({linear.operands[at] for linear, _ in parts} for at in (0, 1))
    if len(parts) < len(qkv) or len(sources) > 1 or not are_quantised_alike(weights):
        return builder.cat([as_row(builder, heads) for heads in qkv], 2)
    weight, biases = builder.cat([weight_of(builder, part) for part in parts], 0), biases_of(builder, parts)
    return builder.linear(parts[0][0].operands[0], weight, builder.cat(biases, 0) if biases else None)


def _cache_constants(attention: Attention, cache: Cache, pools: Pools) -> dict[str, float]:
    shared = ("query_heads", "kv_heads", "key_width", "value_width", "token_part", "token_parts", "latent")
    return {name: getattr(attention, name) for name in shared} | {
        "key_columns": stored_width(attention.key_width, cache.spec.dtype),
        "value_columns": 0 if attention.latent else stored_width(attention.value_width, cache.spec.dtype),
        "cache_type": CACHE_ELEMENTS[cache.spec.dtype],
        "pool": pools.number_of(cache),
        "pools": len(pools.sizes.pools),
        "page_rows": cache.spec.page_rows,
    }


def _attend(
    op: ir.Operation,
    calls: KernelCalls,
    inputs: dict[str, ir.Value | None],
    constants: dict[str, float],
    sizes: dict[str, ir.Value],
) -> dict[str, ir.Value]:
    """Replaces `op`. Returns the split-KV scratch buffer, if any, for the cache's next reader."""
    attention, builder, scratch = Attention.read(op), Builder(op), ["partials"] * ("partials" in inputs)
    inputs = inputs | {
        "head_map": builder.integers(attention.head_map),
        "slopes": builder.floats(attention.slopes) if attention.slopes else None,
        "sinks": attention.sinks,
    }
    constants = constants | {
        "most_queries": max(Counter(attention.head_map).values()),  # of one KV head
        "window": attention.window or 0,
        "chunked": attention.chunked,
        "dot": abi.DOTS[calls.packer.arithmetic.attention],
        "scale": attention.scale,
        "soft_cap": attention.soft_cap or 0.0,
    }
    heads, widths = attention.query_heads, [type_of(result).shape[3] for result in op.results]
    outputs = {
        name: TensorType((1, DYNAMIC, heads * width))
        for name, width in zip(("out", "lse"), widths, strict=False)
    }
    results = calls.call(builder, abi.ATTEND, inputs, constants, outputs, scratch, sizes)
    by_token = [
        builder.view(row, (1, DYNAMIC, heads, width)) for row, width in zip(results, widths, strict=False)
    ]
    replace_op(op, *(builder.permute(each, [0, 2, 1, 3]) for each in by_token))
    return dict(zip(scratch, results[len(outputs) :], strict=True))


def offload_attention(write_op: ir.Operation, calls: KernelCalls, pools: Pools) -> int:
    """Offloads a write and the attention ops that read it. Returns how many of those it took."""
    write, readers = CacheWrite.read(write_op), readers_of(write_op)
    first, cache = Attention.read(readers[0]), write.cache
    if max(first.key_width, first.value_width) > MAX_HEAD_WIDTH:
        return 0
    builder = Builder(readers[0])
    pages = pools.pages(
        builder, cache, TensorType((DYNAMIC, cache.spec.page_elements), cache.element).as_builtin()
    )
    table = pools.table(builder)
    sizes = {"table": table.size, "cache": pages.size}
    buffers = {"table": table.tensor, "cache": pages.tensor}
    for number, op in enumerate(readers):
        attention, builder = Attention.read(op), Builder(op)
        key, value = (None, None) if number else (write.key, write.value)
        prepared = prepare_heads(builder, attention.query, key, value)
        inputs = {"qkv": _fused_qkv(builder, prepared.heads), **prepared.inputs}
        inputs |= {"slots": attention.slots, "indices": attention.indices}
        constants = prepared.constants | _cache_constants(attention, cache, pools)
        if not number:
            floats = abi.partials_floats(attention.query_heads, attention.value_width)
            scratch = {"partials": TensorType((floats,))} if calls.target.splits_kv else {}
            written = calls.call(
                builder, abi.WRITE_CACHE, inputs | buffers, constants, scratch, ["cache"], sizes
            )
            buffers |= zip([*scratch, "cache"], written, strict=True)
            pages.store(builder, written[-1])
        buffers |= _attend(op, calls, inputs | buffers, constants, sizes)
    write_op.erase()
    return len(readers)
