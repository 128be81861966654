"""Links several variants of each kernel, at the large model's shapes, for the host to time.

A case is some buffers and its variants, each a chain of launches that gives the same `out`.
"""

import hashlib
import json
import random
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from scales import Scale

from kvpass.cache_spec import CacheSpec, ceil_div
from kvpass.quantisation.config import AT_EXPORT
from kvpass.quantisation.packing import WeightLayout
from kvpass.targets.cuda import linear
from kvpass.targets.cuda.attention import Attention, write_cache
from kvpass.targets.cuda.launch import MULTIPROCESSORS, Launch, Launches
from kvpass.targets.cuda.linear import Projection, Tiling
from kvpass.targets.cuda.ptx import module_text
from kvpass.targets.kernels import abi
from kvpass.targets.kernels.abi import PANEL, SLAB, Activation, Dot, Element, NormKind, WeightFormat
from kvpass.targets.kernels.packing import format_of

_TILINGS = [linear.SMALL_TILES, linear.LARGE_TILES, linear.LARGE_QUANTISED_TILES, Tiling(4, 2, 2, 8)]
_EXPERT_TILINGS = [linear.EXPERT_TILES, Tiling(4, 4, 1, 4), Tiling(4, 4, 2, 4)]


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    buffers: dict[str, dict[str, Any]]  # as host/kernels.py reads them
    streamed: str  # the buffer that the time depends on
    read_bytes: int
    operations: int
    first: list[Launch]  # before each variant
    variants: Mapping[str, Launch]
    launches: Launches  # that an export chooses from

    @property
    def default(self) -> Launch:
        return next(launch for most, launch in self.launches if most is None or self.tokens <= most)


def _random(kind: str, size: int) -> dict[str, Any]:
    return {"random": kind, "bytes": size}


def _listed(dtype: str, values: Any) -> dict[str, Any]:
    return {"dtype": dtype, "values": list(values)}


def _weight_format(weights: str, depth: int) -> tuple[dict[str, Any], int]:
    """And the bytes for each column of the result."""
    if weights == "bf16":
        return asdict(WeightFormat(Element.BF16, SLAB, depth // SLAB)), 2 * depth
    own = AT_EXPORT[weights]
    layout = WeightLayout(own.codes, own.group, depth // own.group, "f16", own.has_zeros, False)
    return format_of(layout, Dot.F32), layout.row_bytes


def _projection(
    name: str, shape: dict[str, int], weights: str, tokens: int, terms: int | None = None
) -> Case:
    given = {"norm": NormKind.RMS, "epsilon": 1e-5, "gated": 0, "matrices": 1, "choices": 1} | shape
    described, column_bytes = _weight_format(weights, depth := given["depth"])
    activation = Activation.SILU if given["gated"] else Activation.IDENTITY
    projection = Projection(given | described | {"activation": activation}, terms)
    columns, rows = given["width"] * (1 + given["gated"]), tokens * given["choices"]
    buffers = {
        "input": _random("f32", 4 * tokens * depth),
        "norm_weights": _random("f32", 4 * depth),
        "weight": _random(
            "bf16" if weights == "bf16" else "si32", given["matrices"] * columns * column_bytes
        ),
        "packed_inputs": _random("f32", tokens * projection.packed_input_bytes),
        "out": _random("f32", 4 * rows * given["width"]),
    }
    chosen = [0]
    if given["matrices"] > 1:
        sample = random.Random(0).sample
        chosen = [each for _ in range(tokens) for each in sample(range(given["matrices"]), given["choices"])]
        buffers["experts"] = _listed("int64", chosen)
    if tokens <= abi.BATCH_ROWS:
        kernel = projection.row if tokens == 1 else projection.batch
        variants = {f"{warps} warps": kernel(warps) for warps in (4, 8, 16)}
        if tokens == 1:
            in_parts = {parts: projection.row(panel_parts=parts) for parts in projection.possible_parts}
            variants |= {
                f"panels in {parts}, {each.warps} warps": each
                for parts, each in in_parts.items()
                if each not in variants.values()
            }
    else:
        tilings = _EXPERT_TILINGS if given["matrices"] > 1 else _TILINGS
        variants = {f"Tiling{astuple(each)}": projection.tile(each) for each in tilings}
    return Case(
        f"{name}, {weights}{f', {terms} terms' if terms else ''}, {tokens} tokens",
        tokens,
        buffers,
        "weight",
        len(set(chosen)) * columns * column_bytes,
        2 * rows * columns * depth,
        [projection.pack_inputs()] * (tokens > 1),
        variants,
        projection.launches(),
    )


def _projections(scale: Scale) -> Iterator[Case]:
    config, prefill, experts = scale.config, scale.prefills[0], scale.experts | {"gated": 1, "norm": 0}
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"] + 2 * config["num_key_value_heads"]
    shapes = {
        "qkv": {"depth": hidden, "width": heads * config["head_dim"]},
        "output": {"depth": hidden, "width": hidden, "norm": 0},
        "gate and up": {"depth": hidden, "width": inner, "gated": 1},
        "down": {"depth": inner, "width": hidden, "norm": 0},
    }
    for weights in scale.weights:
        yield from (_projection(name, shape, weights, 1) for name, shape in shapes.items())
    for name in ("gate and up", "down"):
        yield from (_projection(name, shapes[name], "bf16", prefill, terms) for terms in (1, 2, 3))
        yield _projection(name, shapes[name], "int4", prefill)
        yield from (_projection(name, shapes[name], each, abi.BATCH_ROWS) for each in ("bf16", "int4"))
    yield from (_projection("experts", experts, "bf16", tokens, 1) for tokens in (1, prefill))


def _attention(scale: Scale, held: int, tokens: int) -> Case:
    queries, kv_heads, width = (
        scale.config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    spec, end = CacheSpec(kv_heads, width, width, "f16"), held + tokens
    off = "rotary_start interleaved norms_last has_value_norm queries_only"
    off += " pool token_part window soft_cap epsilon"
    given = dict.fromkeys(off.split(), 0) | dict.fromkeys(("key_width", "value_width", "rotary_width"), width)
    given |= {"query_heads": queries, "kv_heads": kv_heads, "most_queries": queries // kv_heads, "pools": 1}
    given |= {"cache_type": Element.F16, "page_rows": spec.page_rows, "token_parts": 1, "scale": width**-0.5}
    attention, pages = Attention(given), ceil_div(end, spec.page_rows)
    partials_bytes = 4 * abi.partials_floats(queries, width)
    buffers = {
        "qkv": _random("f32", 4 * tokens * (queries + 2 * kv_heads) * width),
        "cos": _random("f32", 4 * tokens * width),
        "sin": _random("f32", 4 * tokens * width),
        "slots": _listed("int64", [0] * tokens),
        "indices": _listed("int64", range(held, end)),
        "table": _listed("int32", [1, end, pages, pages, *range(pages)]),
        "head_map": _listed("int64", (head * kv_heads // queries for head in range(queries))),
        "cache": _random("f16", pages * spec.page_bytes),
        "partials": _random("f32", partials_bytes),
        "out": _random("f32", 4 * tokens * queries * width),
    }
    if tokens == 1:
        counts = [MULTIPROCESSORS * each for each in ((1, 2, 4) if held > 4 * PANEL else (2,))]
        variants = {
            f"{warps} warps, {blocks} blocks": attention.split(warps, blocks)
            for warps in (2, 4, 8)
            for blocks in counts
        }
    else:
        variants = {f"{warps} warps": attention.tile(warps) for warps in (2, 4, 8)}
    return Case(
        f"attention, {tokens} tokens after {held}",
        tokens,
        buffers,
        "cache",
        end * spec.page_bytes // spec.page_rows,
        4 * queries * width * sum(range(held + 1, end + 1)),
        [write_cache(given)],
        variants,
        attention.launches(partials_bytes),
    )


def write_variants(path: Path, scale: Scale) -> None:
    prefill, texts = scale.prefills[0], {}
    cases = [_attention(scale, depth, 1) for depth in scale.depths] + list(_projections(scale))
    cases += [_attention(scale, held, prefill) for held in (0, scale.depths[1] - prefill)]

    def linked(case: Case, launch: Launch) -> dict[str, Any]:
        text = module_text({"kernel": launch}, list(case.buffers))
        texts[name := f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.ptx"] = text
        grid = [each.blocks(case.tokens) for each in launch.grid]
        return {"ptx": name, "grid": grid, "threads": launch.threads, "shared_bytes": launch.shared_bytes}

    def described(case: Case) -> dict[str, Any]:
        others = {name: each for name, each in case.variants.items() if each != case.default}
        default = next((f" ({name})" for name in case.variants if name not in others), "")
        chains = {
            name: [linked(case, each) for each in (*case.first, launch)]
            for name, launch in ({f"default{default}": case.default} | others).items()
        }
        kept = ("name", "tokens", "buffers", "streamed", "read_bytes", "operations")
        return {key: getattr(case, key) for key in kept} | {"variants": chains}

    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cases.json", json.dumps(list(map(described, cases))))
        for name, text in texts.items():
            archive.writestr(name, text)
