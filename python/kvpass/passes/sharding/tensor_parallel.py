"""Tensor parallelism: divides each layer by heads or tokens, inner width, channels and vocabulary."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby

from iree.compiler import ir

from kvpass.errors import KVPassError
from kvpass.ir.attention import ATTENTION, Attention, decoder_function, number_caches
from kvpass.ir.axes import POINTWISE
from kvpass.ir.builder import Builder, device_of
from kvpass.ir.devices import ALL_REDUCE, build_all_reduce, build_lookup
from kvpass.ir.diagnostics import RefusalError, describe
from kvpass.ir.experts import PROJECTIONS, is_head_projection, project_like
from kvpass.ir.graph import (
    ancestors,
    erase_dead_ops,
    functions,
    name_of,
    ops_in,
    producer,
    replace_op,
    terminator,
    users,
)
from kvpass.ir.index_maps import MOVES
from kvpass.ir.parameters import is_constant
from kvpass.ir.recurrent import CAUSAL_CONV, SCANS, number_layers
from kvpass.ir.signature import find_argument
from kvpass.ir.tensors import carries_tokens, is_tensor, shape_of, type_of
from kvpass.passes.sharding.delay_reductions import delay_reductions
from kvpass.passes.sharding.recurrent import split_convolutions, split_scan
from kvpass.passes.sharding.selection import Selector
from kvpass.planning.heads import HeadShard, place_heads
from kvpass.planning.shares import Shares, listed_by_share, split_among

log = logging.getLogger(__name__)

_NARROWEST_MLP = 5

# A range of heads or columns, and the devices that divide it. A device is listed once for each of its shares.
Slice = tuple[Sequence[int], range]


def _merge_by_lse(builder: Builder, parts: list[Sequence[ir.Value]]) -> Sequence[ir.Value]:
    """Merges (output, log-sum-exp) pairs into one, as flash decoding does. An empty part has weight 0."""
    if len(parts) == 1:
        return parts[0]
    largest = reduce(lambda a, b: builder.pointwise("maximum", a, b), (lse for _, lse in parts))
    weights = [builder.pointwise("exp", builder.pointwise("sub.Tensor", lse, largest, 1)) for _, lse in parts]
    outputs = [builder.pointwise("mul.Tensor", p[0], w) for p, w in zip(parts, weights, strict=True)]
    output, total = reduce(builder.add, outputs), reduce(builder.add, weights)
    merged = builder.pointwise("div.Tensor", output, total)
    return merged, builder.add(largest, builder.pointwise("log", total))


def _feeding_ops(value: ir.Value, boundaries: set[ir.Operation]) -> list[ir.Operation]:
    """The ops whose results reach a value through only ops that keep its columns or heads apart."""

    def is_source(op: ir.Operation) -> bool:
        name = name_of(op)
        is_passed = (
            name in POINTWISE or name in (*MOVES, CAUSAL_CONV) or is_head_projection(op) or _is_statistic(op)
        )
        return op in boundaries or name == ALL_REDUCE or not is_passed

    return [
        op for op in ancestors([value], stop=is_source) if is_source(op) and carries_tokens(op.results[0])
    ]


def _is_whole_projection(op: ir.Operation) -> bool:
    return name_of(op) in PROJECTIONS and device_of(op) is None and is_constant(op.operands[1])


def _is_statistic(op: ir.Operation) -> bool:
    """Whether it is a mean or deviation of a projection's whole row, as in a sparse activation."""
    source = producer(op.operands[0]) if name_of(op).startswith(("aten.mean.", "aten.std.")) else None
    return source is not None and _is_whole_projection(source)


class _Sharder:
    def __init__(self, shares: Shares) -> None:
        self.shares, self.devices = shares, len(shares)
        self.head_slices: dict[ir.Operation, list[Slice]] = {}  # by the op that joins a block's heads
        self.obstacles: set[str] = set()
        self.counts: Counter[str] = Counter()

    def slices_of(self, count: int) -> list[Slice]:
        return [([device], run) for device, run in split_among(count, listed_by_share(self.shares)).items()]

    def select(self, before: ir.Operation, piece: Slice, value: ir.Value, axis: int) -> ir.Value:
        selector = Selector(before, piece[0])
        selected = selector.select(value, axis, piece[1])
        self.obstacles |= selector.obstacles
        return selected

    def split_attention(self, op: ir.Operation, shards: Sequence[HeadShard]) -> None:
        attention, outputs = Attention.read(op), []
        slices: list[Slice] = []
        for heads, group in groupby(range(self.devices), key=lambda device: shards[device].query_heads):
            devices = [device for device in group for _ in shards[device].parts_held]
            needed = [attention.head_map[head] for head in heads]
            kv_heads = range(needed[0], needed[-1] + 1)
            # A latent is normalised as a whole, so there is no projection to divide among a group.
            key = self.select(op, (devices[:1] if attention.latent else devices, kv_heads), attention.key, 1)
            own = replace(
                attention,
                query=self.select(op, (devices, heads), attention.query, 1),
                key=key,
                value=key if attention.latent else self.select(op, (devices, kv_heads), attention.value, 1),
                head_map=tuple(head - needed[0] for head in needed),
                slopes=attention.slopes and attention.slopes[heads.start : heads.stop],
                sinks=None if attention.sinks is None else Builder(op).take(attention.sinks, 0, heads),
                token_parts=len(devices),
                returns_lse=len(devices) > 1,
            )
            # A sink counts once, so the group's first device has it.
            parts: defaultdict[int, list[Sequence[ir.Value]]] = defaultdict(list)
            for part, device in enumerate(devices):
                of_part = replace(own, token_part=part, sinks=None if part else own.sinks)
                parts[device].append(list(of_part.build(Builder(op, device)).results))
            # Each device merges its own parts first, and so sends one result.
            merged = [_merge_by_lse(Builder(op, device), held) for device, held in parts.items()]
            outputs.append(_merge_by_lse(Builder(op), merged)[0])
            slices.append((devices, heads))
        joined = Builder(op).cat(outputs, 1)
        self.head_slices[producer(joined)] = slices
        replace_op(op, joined)
        self.counts["attention blocks"] += 1

    def split_scan(self, op: ir.Operation) -> None:
        joined, runs = split_scan(op, self.shares)
        self.head_slices[joined] = [([device], run) for device, run in runs.items()]
        self.counts["scans"] += 1

    def input_slices(self, linear: ir.Operation) -> list[Slice]:
        """How a projection's input is divided among the devices already, or can be; empty if neither."""
        width = shape_of(linear.operands[0])[-1]
        sources = _feeding_ops(linear.operands[0], set(self.head_slices))
        joined = [op for op in sources if op in self.head_slices]
        if joined and width % (heads := self.head_slices[joined[0]][-1][1].stop) == 0:
            step, slices = width // heads, self.head_slices[joined[0]]
            between = ancestors([linear.operands[0]], stop=lambda op: op in sources)
            if any(map(is_head_projection, between)):  # which can be divided only by whole heads
                slices = [
                    ([device], run[own.start : own.stop])
                    for on, run in slices
                    for device, own in split_among(len(run), on).items()
                ]
            return [(on, range(run.start * step, run.stop * step)) for on, run in slices]
        # A low-rank pair, or a few mixing coefficients, are not worth a reduction.
        is_small = width < _NARROWEST_MLP or producer(linear.operands[0]) in sources
        if sources and all(map(_is_whole_projection, sources)) and not is_small:
            self.counts["MLPs"] += 1
            return self.slices_of(width)
        return []

    def split_inputs(self, linear: ir.Operation, slices: list[Slice]) -> None:
        source, weight, bias = linear.operands[:3]
        plain = Builder(linear)
        partials: list[ir.Value] = []
        for devices, columns in slices:
            # A group of several devices has joined its heads' outputs; there is no projection left to divide.
            held = self.select(linear, (devices[:1], columns), source, -1)
            for device, run in split_among(len(columns), devices).items():
                own_weight = plain.take(weight, -1, columns[run.start : run.stop])
                own_bias = bias if is_tensor(bias) and not partials else None
                own_input = plain.take(held, -1, run)
                partials.append(
                    project_like(Builder(linear, device), linear, own_input, own_weight, own_bias)
                )
        replace_op(linear, build_all_reduce(plain, partials, self.devices))

    def split_outputs(self, linear: ir.Operation) -> None:
        """Divides a projection by its output columns, for a result that every device needs whole."""
        piece = listed_by_share(self.shares), range(shape_of(linear.result)[-1])
        replace_op(linear, self.select(linear, piece, linear.result, -1))

    def split_output_head(self, function: ir.Operation) -> None:
        end = terminator(function)
        for position, logits in enumerate(end.operands):
            sources = _feeding_ops(logits, set(self.head_slices)) if is_tensor(logits) else []
            if len(sources) == 1 and _is_whole_projection(sources[0]):
                pieces = [
                    self.select(end, piece, logits, -1) for piece in self.slices_of(shape_of(logits)[-1])
                ]
                end.operands[position] = Builder(end).cat(pieces, -1)
                self.counts["output heads"] += 1

    def split_embedding(self, op: ir.Operation) -> None:
        table, ids = op.operands[:2]
        partials = [
            build_lookup(Builder(op, device), Builder(op).take(table, 0, rows), ids, rows.start)
            for (device,), rows in self.slices_of(shape_of(table)[0])
        ]
        replace_op(op, build_all_reduce(Builder(op), partials, self.devices))
        self.counts["embeddings"] += 1


def _place(op: ir.Operation, shares: Shares, split: str) -> Sequence[HeadShard]:
    attention = Attention.read(op)
    kv_heads = attention.original_kv_heads * attention.kv_repeat
    try:
        return place_heads(attention.query_heads, kv_heads, shares, split)
    except KVPassError as error:
        raise RefusalError(op, str(error)) from error


def _report(decoder: ir.Operation, sharder: _Sharder, split: str) -> None:
    done = ", ".join(f"{count} {what}" for what, count in sharder.counts.items())
    log.debug("shard: %s divided among %d devices, attention by %s", done, sharder.devices, split)
    for obstacle in sorted(sharder.obstacles):
        log.info("shard: %s needs its whole input, so it is split only afterwards", obstacle)
    whole = Counter(describe(op.location) for op in ops_in(decoder) if _is_whole_projection(op))
    for line, count in sorted(whole.items()):
        log.info("shard: %d projections at %s stay whole on every device", count, line)


def split_within_layers(module: ir.Operation, shares: Shares, split: str) -> None:
    decoder, sharder = decoder_function(module), _Sharder(shares)
    placements = [_place(op, shares, split) for op in ops_in(decoder, ATTENTION)]
    number_caches(module)
    for op, shards in zip(ops_in(decoder, ATTENTION), placements, strict=True):
        sharder.split_attention(op, shards)
    number_layers(module)
    for op in ops_in(decoder, *SCANS):
        sharder.split_scan(op)
    sharder.split_output_head(decoder)
    erase_dead_ops(decoder)
    for op in filter(_is_whole_projection, ops_in(decoder, *PROJECTIONS)):
        if inputs := sharder.input_slices(op):
            sharder.split_inputs(op, inputs)
    erase_dead_ops(decoder)
    split_convolutions(decoder, shares)
    for op in filter(_is_whole_projection, ops_in(decoder, *PROJECTIONS)):
        if any(map(_is_statistic, users(op.result))):
            sharder.split_outputs(op)
    delay_reductions(decoder, len(shares))
    for function in functions(module):
        for op in ops_in(function, "aten.embedding"):
            if find_argument(function, "tokens") is not None and type_of(op.result).dtype == "f32":
                sharder.split_embedding(op)
        erase_dead_ops(function)
    _report(decoder, sharder, split)
