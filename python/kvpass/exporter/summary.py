"""What an export tells its user of the model that it traced, the cache on each device, and the target."""

from kvpass.exporter.options import ExportOptions
from kvpass.planning.plan import Plan
from kvpass.sizes import format_size


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def describe_target(options: ExportOptions) -> str:
    target = options.target
    code = f"{target.kernels_name} kernels" if options.kernels else "generated code alone"
    return f"target: {target.name} ({target.arch}), with {code}"


def describe_layers(plan: Plan) -> list[str]:
    lines = []
    for shape in plan.as_dict(weights=False)["layer_shapes"]:
        cached = "a latent" if shape["latent"] else _counted(shape["kv_heads"], "KV head")
        span = f", in {'chunks' if shape['chunked'] else 'a sliding window'} of {shape['window']} tokens"
        lines.append(
            f"found {_counted(len(shape['layers']), 'attention layer')} with "
            f"{_counted(shape['query_heads'], 'query head')} and {cached}{span * bool(shape['window'])}"
        )
    return lines


def describe_devices(plan: Plan, longest_context: int) -> list[str]:
    sequences = _counted(plan.placement.max_sequences, "sequence")
    state = " and recurrent state" * bool(plan.state_bytes)
    return [
        f"cache{state} for {sequences} of {_counted(plan.usable_context, 'token')}; "
        f"a load may choose a context of up to {longest_context:,}",
        *(f"  device {number}: {format_size(size)}" for number, size in enumerate(plan.cache_bytes)),
    ]
