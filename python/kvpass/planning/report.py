"""A plan as text. It is made from the plan's dictionary alone, so that it cannot differ from --json."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvpass.planning.shares import format_shares
from kvpass.sizes import format_size


def format_report(plan: Mapping[str, Any]) -> str:
    sections = [_model(plan), _devices(plan), _sources(plan)]
    if "memory" in plan:
        sections.append(_memory(plan))
    if "export_command" in plan:
        sections.append(["Export it with:", f"  {plan['export_command']}"])
    assumed = f"this assumes {plan['kv_dtype']}; an export widens the cache of a layer that needs more"
    sections.append(
        [f"Note: {text}." for text in plan["assumptions"] + [assumed] * plan["kv_dtype_is_assumed"]]
        + [f"Warning: {text}." for text in plan["warnings"]]
        + [f"An export is refused: {text}." for text in filter(None, [plan["export_refusal"]])]
    )
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _model(plan: Mapping[str, Any]) -> list[str]:
    lines = [
        f"{plan['model_type'] or 'model'}: {plan['kind'].upper()}, {_counted(plan['layers'], 'layer')}, "
        f"{plan['kv_elements_per_token']:,} cached elements per token"
    ]
    for shape in plan["layer_shapes"]:
        key, value = shape["key_width"], shape["value_width"]
        span = "chunks of" if shape["chunked"] else "window"
        cached = f"{_counted(shape['kv_heads'], 'KV head')}, K {key} and V {value} wide"
        lines.append(
            f"  {_counted(len(shape['layers']), 'cached layer')}: "
            f"{_counted(shape['query_heads'], 'query head')}, "
            + (f"one latent of {key} + {value}" if shape["latent"] else cached)
            + (f", {span} {shape['window']} ({shape['tokens_kept']} tokens kept)" if shape["window"] else "")
        )
    return lines + [
        f"  {_counted(count, f'{kind} layer')}" for kind, count in plan["uncached_layers"].items()
    ]


def _devices(plan: Mapping[str, Any]) -> list[str]:
    rows = [["device", "query heads", "KV heads", "tokens", "cache", "weights", "total"]]
    for number, device in enumerate(plan["devices"]):
        part, parts, held = device["token_part"], device["token_parts"], device["token_parts_held"]
        own = part if held == 1 else f"{part}-{part + held - 1}"
        estimates = (device["weight_bytes"], device["total_bytes"])
        rows.append(
            [
                str(number),
                _run(device["query_heads"]),
                _run(device["kv_heads"]),
                "all" if parts == 1 else f"{own} mod {parts}",
                format_size(device["cache_bytes"]),
                *map(_estimate, estimates),
            ]
        )
    if by_layers := plan["split"] == "layers":
        for row, cell in zip(
            rows, ["layers", *(_run(each["layers"]) for each in plan["devices"])], strict=True
        ):
            row.insert(1, cell)
    if "memory" in plan:
        rows[0] += ["working", "memory"]
        for row, device, size in zip(
            rows[1:], plan["devices"], plan["memory"]["memory_per_device"], strict=True
        ):
            row += [_estimate(device["working_bytes"]), format_size(size)]
    repeat = f", each KV head repeated {plan['kv_repeat']} times" if plan["kv_repeat"] > 1 else ""
    shares = f" in shares of {format_shares(plan['shares'])}" if max(plan["shares"]) > 1 else ""
    head_counts = {(shape["query_heads"], shape["kv_heads"]) for shape in plan["layer_shapes"]}
    state = format_size(sum(device["state_bytes"] for device in plan["devices"]))
    total = sum(device["cache_bytes"] for device in plan["devices"])
    return [
        f"{_counted(len(plan['devices']), 'device')}, split by {plan['split']}{shares}{repeat}; "
        f"{plan['kv_dtype']} cache for {_counted(plan['max_sequences'], 'sequence')} "
        f"of {_counted(plan['context'], 'token')}",
        *_table(rows, text_columns=4 + by_layers),
        *(["Heads are the first cached layer's; bytes cover all layers."] if len(head_counts) > 1 else []),
        *(
            [f"The cache includes {plan['state_pages']} pages of recurrent state, of {state} each."]
            if plan["state_pages"]
            else []
        ),
        f"Cache in all: {format_size(total)}, replication factor {plan['replication']:.2f}",
        f"Weights: {plan['weights']}",
    ]


def _sources(plan: Mapping[str, Any]) -> list[str]:
    rows = [["number", "value", "read from"]]
    for fact, source in plan["sources"].items():
        values = [shape[fact] for shape in plan["layer_shapes"] if shape.get(fact) is not None]
        if fact in ("layers", "model_context"):
            values = [plan[fact]]
        label = fact.replace("_", " ").replace("kv", "KV")
        rows.append([label, ", ".join(map(str, dict.fromkeys(values))), source])
    return _table(rows, text_columns=3)


def _memory(plan: Mapping[str, Any]) -> list[str]:
    fit = plan["memory"]
    verdict = {True: "Fits", False: "Does not fit", None: "The cache alone fits"}[fit["fits"]]
    longest = _counted(fit["longest_context"], "token") if fit["longest_context"] else "none"
    if plan["model_context"] is not None and fit["longest_context"] > plan["model_context"]:
        longest += f" (the model's own limit is {plan['model_context']})"
    fewest = fit["fewest_devices"] or "no number would do"
    if fit["fewest_devices"] is None and fit["longest_context"] and not fit["better_splits"]:
        fewest += "; try a shorter --context"
    sizes, context = fit["memory_per_device"], _counted(plan["context"], "token")
    are_equal, cache_only = len(set(sizes)) == 1, plan["devices"][0]["weight_bytes"] is None
    return [
        f"{verdict} in {' + '.join(map(format_size, sizes[:1] if are_equal else sizes))}: "
        f"the fullest device needs {format_size(fit['needed_bytes'])}"
        + ("" if are_equal else f" of its {format_size(fit['memory_bytes'])}"),
        f"  longest context that fits: {longest}",
        f"  tokens that fit in all, over any sequences: {fit['tokens_in_all']:,}",
        *[f"  fewest devices for {context}: {fewest}"] * are_equal,
        *(f"  with --split {split}, it fits on {count}" for split, count in fit["better_splits"].items()),
        "  Not counted: "
        + ("the weights, which are unknown, most working memory, and " if cache_only else "")
        + "what the driver and the process take for themselves.",
    ]


def _table(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """The first columns are set to the left; the rest are numbers, set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = ["<" if column < text_columns else ">" for column in range(len(widths))]
    lines = (zip(row, aligns, widths, strict=True) for row in rows)
    return ["".join(f"  {cell:{align}{width}}" for cell, align, width in line).rstrip() for line in lines]


def _estimate(size: int | None) -> str:
    return "unknown" if size is None else f"~{format_size(size)}"


def _run(heads: Sequence[int]) -> str:
    return str(heads[0]) if len(heads) == 1 else f"{heads[0]}-{heads[-1]} ({len(heads)})"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
