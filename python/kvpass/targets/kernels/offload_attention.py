"""Hands cached attention to the kernels, with RoPE and per-head norms, after one fused projection."""

from iree.compiler import ir

from kvpass.cache_spec import stored_width
from kvpass.ir.attention import Attention
from kvpass.ir.builder import Builder, device_of
from kvpass.ir.cache import CacheWrite
from kvpass.ir.graph import produced_by, replace_op, users
from kvpass.ir.layout import numbered
from kvpass.ir.parameters import are_quantised_alike
from kvpass.ir.pools import Pools
from kvpass.ir.tensors import DYNAMIC, TensorType, shape_of, type_of
from kvpass.targets.kernels import abi
from kvpass.targets.kernels.abi import CACHE_ELEMENTS, MAX_HEAD_WIDTH, NormKind
from kvpass.targets.kernels.dispatch import KernelCalls
from kvpass.targets.kernels.offload_linear import fits_kernel
from kvpass.targets.kernels.packing import biases_of, weight_of
from kvpass.targets.kernels.patterns import Heads, Norm, match_norm, match_rotation


def _head_norm(heads: Heads) -> Norm | None:
    norm = match_norm(heads.source) if heads.is_whole_source else None
    return norm if norm and norm.kind == NormKind.RMS else None


def _as_row(builder: Builder, heads: Heads) -> ir.Value:
    shape = shape_of(heads.source)
    tokens_first = sorted(range(len(shape)), key=lambda axis: shape[axis] != DYNAMIC)
    if any(size != 1 for size in shape[: shape.index(DYNAMIC)]):
        source = builder.permute(heads.source, tokens_first)
    else:
        source = heads.source
    return builder.take(
        builder.view(source, (1, DYNAMIC, numbered(source).size)), 2, heads.elements.ravel().tolist()
    )


def _side_by_side(builder: Builder, qkv: list[Heads]) -> ir.Value:
    """A row per token with its queries, keys and values."""
    linears = [produced_by(heads.source, "aten.linear") for heads in qkv]
    parts = [
        (linear, heads.elements)
        for linear, heads in zip(linears, qkv, strict=True)
        if linear is not None and fits_kernel(linear) and device_of(linear) == builder.device
    ]
    sources, weights = ({linear.operands[at] for linear, _ in parts} for at in (0, 1))
    if len(parts) < len(qkv) or len(sources) > 1 or not are_quantised_alike(weights):
        return builder.cat([_as_row(builder, heads) for heads in qkv], 2)
    weight, biases = builder.cat([weight_of(builder, part) for part in parts], 0), biases_of(builder, parts)
    return builder.linear(parts[0][0].operands[0], weight, builder.cat(biases, 0) if biases else None)


def offload_attention(write_op: ir.Operation, calls: KernelCalls, pools: Pools) -> bool:
    """A write, and the one attention op that reads it."""
    write, (op, *others) = CacheWrite.read(write_op), users(write_op.result)
    attention, builder, cache = Attention.read(op), Builder(op), write.cache
    if others or max(attention.key_width, attention.value_width) > MAX_HEAD_WIDTH:
        return False

    query, key, cos, sin = Heads.of(attention.query), Heads.of(write.key), None, None
    first, second = match_rotation(query), match_rotation(key)
    if first and second and (first.cos, first.sin) == (second.cos, second.sin):
        query, key, cos, sin = first.heads, second.heads, first.cos, first.sin
    query_norm, key_norm, norm_weights, epsilon = _head_norm(query), _head_norm(key), None, 0.0
    if query_norm and key_norm and query_norm.epsilon == key_norm.epsilon:
        query, key, epsilon = Heads.of(query_norm.source), Heads.of(key_norm.source), key_norm.epsilon
        norm_weights = builder.cat([*query_norm.weights, *key_norm.weights], 0)

    pages = pools.pages(
        builder, cache, TensorType((DYNAMIC, cache.spec.page_elements), cache.element).as_builtin()
    )
    table = pools.table(builder)
    inputs = {
        "qkv": _side_by_side(
            builder, [query, key, *([] if write.value is None else [Heads.of(write.value)])]
        ),
        "norm_weights": norm_weights,
        "cos": cos,
        "sin": sin,
        "slots": attention.slots,
        "indices": attention.indices,
        "table": table.tensor,
        "cache": pages.tensor,
    }
    sizes = {"table": table.size, "cache": pages.size}
    shared = ("query_heads", "kv_heads", "key_width", "value_width", "token_part", "token_parts", "latent")
    constants = {name: getattr(attention, name) for name in shared} | {
        "key_columns": stored_width(attention.key_width, cache.spec.dtype),
        "value_columns": 0 if attention.latent else stored_width(attention.value_width, cache.spec.dtype),
        "rotary_width": 0 if cos is None else shape_of(cos)[-1],
        "cache_type": CACHE_ELEMENTS[cache.spec.dtype],
        "pool": pools.number_of(cache),
        "pools": len(pools.sizes.pools),
        "page_rows": cache.spec.page_rows,
        "epsilon": epsilon,
    }
    floats = abi.partials_floats(attention.query_heads, attention.value_width)
    scratch = {"partials": TensorType((floats,))} if calls.target.divides_keys else {}
    written = calls.call(builder, abi.WRITE_CACHE, inputs, constants, scratch, ["cache"], sizes)
    inputs |= zip([*scratch, "cache"], written, strict=True)
    pages.store(builder, written[-1])

    inputs["head_map"] = builder.integers(attention.head_map)
    inputs["slopes"] = builder.floats(attention.slopes) if attention.slopes else None
    inputs["sinks"] = attention.sinks
    constants = constants | {
        "window": attention.window or 0,
        "dot": abi.DOTS[calls.packer.arithmetic.attention],
        "scale": attention.scale,
        "soft_cap": attention.soft_cap or 0.0,
    }
    heads, widths = attention.query_heads, [type_of(result).shape[3] for result in op.results]
    outputs = {
        name: TensorType((1, DYNAMIC, heads * width))
        for name, width in zip(("out", "lse"), widths, strict=False)
    }
    rows = calls.call(builder, abi.ATTEND, inputs, constants, outputs, list(scratch), sizes)[: len(outputs)]
    by_token = [
        builder.view(row, (1, DYNAMIC, heads, width)) for row, width in zip(rows, widths, strict=True)
    ]
    replace_op(op, *(builder.permute(each, [0, 2, 1, 3]) for each in by_token))
    write_op.erase()
    return True
